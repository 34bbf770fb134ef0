//! Converts published values to and from the form that the coordinator keeps: a byte for the type,
//! and then the content.

use mpictl_common::ids::{AttemptId, ProcessId};
use mpictl_proto::v1 as pb;

use super::ffi::{Info, Proc, Status, Value};
use super::worlds;

const TEXT: u8 = b't';
const BLOB: u8 = b'b';
const UNTIL_FIRST_READ: Value = Value::Persistence(1);

/// Converts the values of a publish. Keys that start with `pmix.` are directives, and are not
/// published.
pub fn publish(publisher: ProcessId, infos: &[Info]) -> Result<pb::Names, Status> {
    let once = infos.iter().any(|(key, value)| key == "pmix.persist" && *value == UNTIL_FIRST_READ);
    let name = |(key, value): &Info| {
        let (kind, content) = match value {
            Value::Text(text) => (TEXT, text),
            Value::Blob(data) => (BLOB, data),
            _ => return Err(Status::UNSUPPORTED),
        };
        let value = [&[kind], &content[..]].concat().into();
        Ok(pb::Name { key: key.clone(), value, publisher: Some(publisher.into()), once })
    };
    let names = infos.iter().filter(|(key, _)| !key.starts_with(b"pmix.")).map(name);
    Ok(pb::Names { names: names.collect::<Result<_, _>>()? })
}

/// Converts a name that a lookup found into its publisher, key and value.
pub fn found(id: AttemptId, name: pb::Name) -> (Proc, Info) {
    let value = match name.value.first() {
        Some(&TEXT) => Value::Text(name.value.slice(1..)),
        Some(&BLOB) => Value::Blob(name.value.slice(1..)),
        _ => Value::Other,
    };
    (worlds::proc(id, name.publisher.into()), (name.key, value))
}
