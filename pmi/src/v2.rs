//! Parses the requests of PMI-2, which are written `cmd=NAME;key=value;...;`.

use std::borrow::Cow;

use crate::command::Command;
use crate::fields::{self, Field, Fields};
use crate::reply::Envelope;
use crate::spawn::split_joining_arguments;
use crate::{ProtocolError, Request, Spawn};

/// The width of the decimal length that comes before each message.
pub const HEADER_BYTES: usize = 6;

/// The two families of client, told apart by how they pad the length.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Dialect {
    /// Pads on the left, and has no way to write a `;` in a value.
    Mpich,
    /// Pads on the right, and doubles a `;` in a value.
    Slurm,
}

/// Returns the length of the body that follows a header, and the dialect that it is in.
pub fn parse_header(header: &[u8; HEADER_BYTES]) -> Result<(usize, Dialect), ProtocolError> {
    let length = fields::parse(header).ok_or(ProtocolError::NotPmi)?;
    Ok((length, if header[0] == b' ' { Dialect::Mpich } else { Dialect::Slurm }))
}

/// Parses the body of one request.
pub fn parse(body: &[u8], dialect: Dialect) -> Result<(Command, Envelope), ProtocolError> {
    if !body.starts_with(b"cmd=") {
        return Err(ProtocolError::NotPmi);
    }
    let fields = match dialect {
        Dialect::Mpich => {
            split_joining_arguments(body, b';', "argv", &["infokeycount=", "subcmd=", "thrid="])
        }
        Dialect::Slurm => split_escaped(body),
    };
    let fields = Fields(&fields);
    let name = fields.required("cmd")?;
    let key = || fields.key("key");
    let value = || fields.value("value");
    let service = || fields.key("name");
    let command = match &*name {
        b"fullinit" => Command::FullInit,
        b"job-getid" => Command::JobId,
        b"kvs-put" => Command::Put { kvs: None, key: key()?, value: value()? },
        b"kvs-fence" => Command::Barrier,
        b"kvs-get" => Command::Get { kvs: fields.optional("jobid"), key: key()? },
        b"info-getjobattr" => Command::Get { kvs: None, key: key()? },
        b"info-putnodeattr" => Command::PutNodeAttribute { key: key()?, value: value()? },
        b"info-getnodeattr" => {
            let wait = fields.get("wait").is_some_and(|wait| wait.eq_ignore_ascii_case(b"true"));
            Command::GetNodeAttribute { key: key()?, wait }
        }
        b"name-publish" => {
            Command::Forward(Request::Publish { service: service()?, port: fields.value("port")? })
        }
        b"name-lookup" => Command::Forward(Request::Lookup { service: service()? }),
        b"name-unpublish" => Command::Forward(Request::Unpublish { service: service()? }),
        b"spawn" => Command::Forward(Request::Spawn(Spawn::from_v2(fields)?)),
        b"job-connect" | b"job-disconnect" | b"ring" => Command::Declined,
        b"abort" => Command::Abort { code: abort_code(fields) },
        b"finalize" => Command::Finalize,
        other => return Err(ProtocolError::unsupported(other)),
    };
    let thread = fields.get("thrid").map(|_| fields.key("thrid")).transpose()?;
    Ok((command, Envelope::V2 { request: name, thread, dialect }))
}

/// Finds the exit code of an abort. `PMI2_Abort` takes no code, so MPICH's client always sends -1
/// and Slurm's sends none. The real one is in the MPI library's text: `application called
/// MPI_Abort(MPI_COMM_WORLD, 7) - process 1`.
fn abort_code(fields: Fields) -> i32 {
    let from_text = || {
        let text = str::from_utf8(fields.get("message").or(fields.get("msg"))?).ok()?;
        let (arguments, _) = text.split_once("MPI_Abort(")?.1.rsplit_once(')')?;
        arguments.rsplit_once(", ")?.1.parse().ok()
    };
    from_text().unwrap_or_else(|| fields.exit_code())
}

/// Splits a body in Slurm's dialect into fields. There, `;;` stands for a `;` in a value.
fn split_escaped(mut rest: &[u8]) -> Vec<Field<'_>> {
    let mut found = Vec::with_capacity(4);
    while !rest.is_empty() {
        let mut end = 0;
        while end < rest.len() && (rest[end] != b';' || rest.get(end + 1) == Some(&b';')) {
            end += if rest[end] == b';' { 2 } else { 1 };
        }
        let (key, value) = fields::split(&rest[..end]);
        found.push((key, unescape(value)));
        rest = rest.get(end + 1..).unwrap_or_default();
    }
    found
}

fn unescape(value: &[u8]) -> Cow<'_, [u8]> {
    if !value.contains(&b';') {
        return Cow::Borrowed(value);
    }
    let mut second = true;
    let first_of_each_pair = value.iter().copied().filter(|&byte| {
        second ^= byte == b';';
        byte != b';' || !second
    });
    Cow::Owned(first_of_each_pair.collect())
}
