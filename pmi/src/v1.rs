//! Parses the one-line requests of PMI-1. They are written `cmd=NAME key=value ...`, with no
//! quoting or escapes.

use std::borrow::Cow;

use memchr::memmem;

use crate::command::Command;
use crate::fields::{self, Field, Fields};
use crate::reply::Envelope;
use crate::{ProtocolError, Request};

/// Parses one request. `line` does not include its newline.
pub fn parse(line: &[u8]) -> Result<(Command, Envelope), ProtocolError> {
    let fields = split(line);
    let fields = Fields(&fields);
    let kvs = || fields.optional("kvsname");
    let service = || fields.key("service");
    let (command, reply) = match fields.get("cmd").unwrap_or_default() {
        b"init" => (Command::Init { version: fields.number("pmi_version")? }, "response_to_init"),
        b"get_maxes" => (Command::Maxes, "maxes"),
        b"get_appnum" => (Command::Appnum, "appnum"),
        b"get_my_kvsname" => (Command::KvsName, "my_kvsname"),
        b"get_universe_size" => (Command::UniverseSize, "universe_size"),
        b"put" => {
            let (key, value) = (fields.key("key")?, fields.value("value")?);
            (Command::Put { kvs: kvs(), key, value }, "put_result")
        }
        b"get" => (Command::Get { kvs: kvs(), key: fields.key("key")? }, "get_result"),
        // Groups belong to PMI 1.2, which is not offered. A group's barrier would hang if it were
        // treated as the world's.
        b"barrier_in" if fields.get("group").is_some() => {
            return Err(ProtocolError::unsupported(b"barrier_in group"));
        }
        b"barrier_in" => (Command::Barrier, "barrier_out"),
        b"publish_name" => {
            let request = Request::Publish { service: service()?, port: fields.value("port")? };
            (Command::Forward(request), "publish_result")
        }
        b"lookup_name" => {
            (Command::Forward(Request::Lookup { service: service()? }), "lookup_result")
        }
        b"unpublish_name" => {
            (Command::Forward(Request::Unpublish { service: service()? }), "unpublish_result")
        }
        b"abort" => (Command::Abort { code: fields.exit_code() }, "abort"),
        b"finalize" => (Command::Finalize, "finalize_ack"),
        other => return Err(ProtocolError::unsupported(other)),
    };
    Ok((command, Envelope::V1 { reply }))
}

/// Splits a line into fields. A field ends at a space, except for those that hold a user's text.
fn split(mut rest: &[u8]) -> Vec<Field<'_>> {
    let mut found = Vec::with_capacity(4);
    while !rest.is_empty() {
        let word = memchr::memchr(b' ', rest).unwrap_or(rest.len());
        let end = match fields::split(&rest[..word]).0 {
            b"value" | b"message" => None,
            b"service" => memmem::find(rest, b" port="),
            b"port" => memmem::find(rest, b" service="),
            _ => Some(word),
        };
        let (field, after) = rest.split_at(end.unwrap_or(rest.len()));
        let (key, value) = fields::split(field);
        found.push((key, Cow::Borrowed(value)));
        rest = after.trim_ascii_start();
    }
    found
}
