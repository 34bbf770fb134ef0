//! Parses `MPI_Comm_spawn` and `MPI_Comm_spawn_multiple`, as both versions of PMI send them.
//!
//! MPICH escapes nothing, so an argument that holds the field separator (a newline in PMI-1, a
//! semicolon in PMI-2) arrives in pieces. They are joined again, up to the next key of the protocol.

use std::borrow::Cow;
use std::num::NonZeroU32;

use bytes::Bytes;

use crate::ProtocolError;
use crate::fields::{self, Field, Fields};

/// A request for one new world. Its ranks run the commands in order, and a command's index is their
/// appnum.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Spawn {
    /// The programs to run. There is at least one.
    pub commands: Vec<SpawnCommand>,
    /// The pairs to give to [`Server::preput`](crate::Server::preput) on each node of the new
    /// world.
    pub preput: Vec<(Bytes, Bytes)>,
}

/// One program of a spawn, and the ranks that run it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SpawnCommand {
    pub program: Bytes,
    /// The arguments, without the program's name.
    pub args: Vec<Bytes>,
    /// How many ranks run the program. There is at least one.
    pub ranks: u32,
    /// The caller's `MPI_Info`, with hints such as `wdir`, `path` and `host`.
    pub info: Vec<(Bytes, Bytes)>,
}

impl Spawn {
    /// Adds the command in the lines between one `mcmd=spawn` and its `endcmd`. Returns true if it
    /// was the last block.
    pub(crate) fn add_v1_block(&mut self, lines: &[u8]) -> Result<bool, ProtocolError> {
        let after = [
            "argcnt=",
            "preput_num=",
            "info_num=",
            "nprocs=",
            "execname=",
            "totspawns=",
            "spawnssofar=",
        ];
        let fields = split_joining_arguments(lines, b'\n', "arg", &after);
        let fields = Fields(&fields);
        let total: usize = fields.number("totspawns")?;
        let position: usize = fields.number("spawnssofar")?;
        if position != self.commands.len() + 1 || position > total {
            return Err(ProtocolError::SpawnOrder);
        }
        // Intel MPI repeats these in every block.
        if self.preput.is_empty() {
            self.preput = fields.pairs("preput_num", "preput_key_", "preput_val_")?;
        }
        self.commands.push(SpawnCommand {
            program: fields.required("execname")?,
            args: fields.list("argcnt", "arg", 1)?,
            ranks: fields.number::<NonZeroU32>("nprocs")?.get(),
            info: fields.pairs("info_num", "info_key_", "info_val_")?,
        });
        Ok(position == total)
    }

    /// Parses a PMI-2 spawn. The same keys repeat for each command, and `subcmd` starts the next
    /// command.
    pub(crate) fn from_v2(all: Fields) -> Result<Self, ProtocolError> {
        let commands = (all.0.chunk_by(|_, (key, _)| *key != b"subcmd").skip(1).map(Fields))
            .map(|fields| {
                Ok(SpawnCommand {
                    program: fields.required("subcmd")?,
                    args: fields.list("argc", "argv", 0)?,
                    ranks: fields.number::<NonZeroU32>("maxprocs")?.get(),
                    info: fields.pairs("infokeycount", "infokey", "infoval")?,
                })
            })
            .collect::<Result<Vec<_>, _>>()?;
        if commands.is_empty() || commands.len() != all.number("ncmds")? {
            return Err(ProtocolError::SpawnOrder);
        }
        Ok(Self { commands, preput: all.pairs("preputcount", "ppkey", "ppval")? })
    }
}

/// Splits `text` at each `separator`. The value of a key `{argument}N` runs on to the next such
/// key, or to a piece that starts with one of `after`.
pub fn split_joining_arguments<'a>(
    text: &'a [u8],
    separator: u8,
    argument: &str,
    after: &[&str],
) -> Vec<Field<'a>> {
    let mut found: Vec<Field> = Vec::new();
    let mut in_argument = false;
    for piece in text.strip_suffix(&[separator]).unwrap_or(text).split(|&byte| byte == separator) {
        let (key, value) = fields::split(piece);
        let opens_argument = fields::index(key, argument).is_some();
        let runs_on = in_argument
            && !opens_argument
            && !after.iter().any(|next| piece.starts_with(next.as_bytes()));
        match found.last_mut() {
            Some((_, value)) if runs_on => {
                value.to_mut().push(separator);
                value.to_mut().extend_from_slice(piece);
            }
            _ => {
                found.push((key, Cow::Borrowed(value)));
                in_argument = opens_argument;
            }
        }
    }
    found
}
