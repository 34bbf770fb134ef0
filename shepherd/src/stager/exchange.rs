//! Sends the stager's requests to the coordinator by way of the agent, which repeats each request
//! until it is answered.

use std::collections::VecDeque;
use std::fs::File;
use std::io::{self, Read, Write};

use bytes::{Bytes, BytesMut};
use mpictl_proto::v1::{self as pb, file_request};
use prost::Message;
use tokio_util::codec::Encoder;

use super::StepError;
use crate::frame::{Codec, MAX_FILE_REQUESTS, MAX_FRAME_BYTES};

/// A job's nodes have about this many requests open between them, and at least one each.
const JOB_WINDOW: usize = 32;

/// The stager's end of the files connection.
pub struct Exchange {
    agent: File,
    /// How many requests this node may have open at once.
    window: usize,
}

impl Exchange {
    pub fn new(agent: File, shares: u32) -> Self {
        Self { agent, window: (JOB_WINDOW / shares.max(1) as usize).clamp(1, MAX_FILE_REQUESTS) }
    }

    /// Sends all requests, with a few open at a time. Calls `answered` for each in order, with its
    /// tag and with its data or its error.
    pub fn run<T>(
        &self,
        mut requests: impl Iterator<Item = Result<(T, file_request::Kind), StepError>>,
        mut answered: impl FnMut(T, Result<Bytes, String>) -> Result<(), StepError>,
    ) -> Result<(), StepError> {
        let mut open = VecDeque::new();
        loop {
            for request in requests.by_ref().take(self.window - open.len()) {
                let (tag, kind) = request?;
                send(&self.agent, &pb::FileRequest { kind: Some(kind) })
                    .or(Err(StepError::CutOff))?;
                open.push_back(tag);
            }
            let Some(tag) = open.pop_front() else { return Ok(()) };
            let reply: pb::FileReply = receive(&self.agent).or(Err(StepError::CutOff))?;
            answered(tag, reply.error.map_or(Ok(reply.data), Err))?;
        }
    }
}

/// Writes one framed message, and blocks until it is written.
pub fn send(mut socket: &File, message: &(impl Message + Clone)) -> io::Result<()> {
    let mut frame = BytesMut::new();
    Codec::<_>::default().encode(message.clone(), &mut frame)?;
    socket.write_all(&frame)
}

/// Reads one framed message, and blocks until it has come.
pub fn receive<M: Message + Default>(mut socket: &File) -> io::Result<M> {
    let mut header = [0; 4];
    socket.read_exact(&mut header)?;
    let mut body = vec![0; (u32::from_be_bytes(header) as usize).min(MAX_FRAME_BYTES)];
    socket.read_exact(&mut body)?;
    Ok(M::decode(Bytes::from(body))?)
}
