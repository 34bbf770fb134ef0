//! Cuts one rank's byte stream into requests.
//!
//! The version is detected again for each message, because PMI-2 opens with a PMI-1 line and may do
//! so again. Neither the messages nor the error depend on how the stream was cut into reads.

use std::mem;

use crate::command::{Command, Message};
use crate::error::within;
use crate::limits::{MAX_MESSAGE_BYTES, MAX_SPAWN_BYTES};
use crate::reply::Envelope;
use crate::{ProtocolError, Request, Spawn, v1, v2};

/// Holds the part of one rank's input that is not yet a whole request.
#[derive(Debug, Default)]
pub struct Decoder {
    /// The start of a line or message whose end has not come.
    partial: Vec<u8>,
    spawn: Option<OpenSpawn>,
}

/// A PMI-1 spawn request, which is a block of lines for each command.
#[derive(Debug, Default)]
struct OpenSpawn {
    request: Spawn,
    /// The lines since `mcmd=spawn`; `None` between blocks.
    block: Option<Vec<u8>>,
    size: usize,
}

impl Decoder {
    /// Takes the next message off the front of `input`. `None` means that all of it was consumed.
    pub fn next(&mut self, input: &mut &[u8]) -> Result<Option<Message>, ProtocolError> {
        while let Some(first) = self.partial.first().or(input.first()) {
            if self.spawn.is_none() && matches!(first, b' ' | b'0'..=b'9') {
                return self.next_v2(input);
            }
            let Some(line) = self.next_line(input)? else { break };
            if let Some(message) = self.read_line(&line)? {
                return Ok(Some(message));
            }
        }
        Ok(None)
    }

    fn next_v2(&mut self, input: &mut &[u8]) -> Result<Option<Message>, ProtocolError> {
        self.fill(v2::HEADER_BYTES, input);
        let Some(header) = self.partial.first_chunk() else { return Ok(None) };
        let (length, dialect) = v2::parse_header(header)?;
        within("a PMI message", length, MAX_MESSAGE_BYTES)?;
        let size = v2::HEADER_BYTES + length;
        self.fill(size, input);
        if self.partial.len() < size {
            return Ok(None);
        }
        let whole = mem::take(&mut self.partial);
        let (command, envelope) = v2::parse(&whole[v2::HEADER_BYTES..], dialect)?;
        Ok(Some(Message { command, envelope, size }))
    }

    /// Takes a whole line from the input, and returns it without its newline.
    fn next_line(&mut self, input: &mut &[u8]) -> Result<Option<Vec<u8>>, ProtocolError> {
        let length = self.partial.len() + memchr::memchr(b'\n', input).unwrap_or(input.len());
        self.fill(length.min(MAX_MESSAGE_BYTES + 1), input);
        // Stray output is refused at once: it may never bring a newline.
        let opens = |with: &[u8]| self.partial.iter().zip(with).all(|(a, b)| a == b);
        if self.spawn.is_none() && !opens(b"cmd=") && !opens(b"mcmd=") {
            return Err(ProtocolError::NotPmi);
        }
        within("a PMI message", length, MAX_MESSAGE_BYTES)?;
        Ok(input.split_off_first().map(|_newline| mem::take(&mut self.partial)))
    }

    /// Moves input to `partial` until that holds `size` bytes.
    fn fill(&mut self, size: usize, input: &mut &[u8]) {
        let wanted = size.saturating_sub(self.partial.len());
        let (taken, rest) = input.split_at(wanted.min(input.len()));
        self.partial.extend_from_slice(taken);
        *input = rest;
    }

    fn read_line(&mut self, line: &[u8]) -> Result<Option<Message>, ProtocolError> {
        if self.spawn.is_some() || line.starts_with(b"mcmd=") {
            self.read_spawn_line(line)
        } else if line.is_empty() {
            Ok(None)
        } else {
            let (command, envelope) = v1::parse(line)?;
            Ok(Some(Message { command, envelope, size: line.len() + 1 }))
        }
    }

    fn read_spawn_line(&mut self, line: &[u8]) -> Result<Option<Message>, ProtocolError> {
        let mut open = self.spawn.take().unwrap_or_default();
        open.size += line.len() + 1;
        within("a PMI spawn request", open.size, MAX_SPAWN_BYTES)?;
        match (&mut open.block, line) {
            (None, b"") => {}
            (None, b"mcmd=spawn") => open.block = Some(Vec::new()),
            (None, _) => {
                let command = line.strip_prefix(b"mcmd=");
                return Err(command.map_or(ProtocolError::SpawnOrder, ProtocolError::unsupported));
            }
            (Some(block), b"endcmd") => {
                if open.request.add_v1_block(block)? {
                    return Ok(Some(Message {
                        command: Command::Forward(Request::Spawn(open.request)),
                        envelope: Envelope::V1 { reply: "spawn_result" },
                        size: open.size,
                    }));
                }
                open.block = None;
            }
            (Some(block), _) => {
                block.extend_from_slice(line);
                block.push(b'\n');
            }
        }
        self.spawn = Some(open);
        Ok(None)
    }
}
