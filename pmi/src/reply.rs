//! Writes a reply in the version and dialect of its request.
//!
//! Every reply has `rc`, without which MPICH 4.0 and Intel MPI abort. A value that the client could
//! not read back turns the reply into an error, so that no stored byte can break the framing.

use bytes::Bytes;

use crate::limits::MAX_VALUE_BYTES;
use crate::v2::{Dialect, HEADER_BYTES};

/// The longest reason in an error reply. It keeps the reply well inside the 1,024-byte line of
/// MPICH 4.0.
const MAX_REASON_BYTES: usize = 400;

/// What must be kept of a request in order to answer it.
#[derive(Debug)]
pub enum Envelope {
    V1 { reply: &'static str },
    V2 { request: Bytes, thread: Option<Bytes>, dialect: Dialect },
}

impl Envelope {
    /// Writes a success with these fields, or an error if the client could not read one of them.
    pub fn ok(&self, fields: &[(&str, &[u8])]) -> Bytes {
        if fields.iter().all(|(_, value)| self.can_carry(value)) {
            self.write(b"0", fields)
        } else {
            self.failed("the value cannot be written in this version of PMI")
        }
    }

    /// Writes an error. Characters of `reason` that could break the framing are replaced.
    pub fn failed(&self, reason: &str) -> Bytes {
        let (key, space) = match self {
            Self::V1 { .. } => ("msg", b'_'),
            Self::V2 { .. } => ("errmsg", b' '),
        };
        let reason = if reason.is_empty() { "failed" } else { reason };
        let plain = |byte: u8| byte.is_ascii_graphic() && !matches!(byte, b';' | b'\\');
        let reason = reason.bytes().take(MAX_REASON_BYTES);
        let reason: Vec<u8> = reason.map(|byte| if plain(byte) { byte } else { space }).collect();
        self.write(b"1", &[(key, &reason)])
    }

    /// Writes the result of a get. A missing key is an error only in PMI-1.
    pub fn value(&self, value: Option<&[u8]>) -> Bytes {
        match (self, value) {
            (Self::V1 { .. }, Some(value)) => self.ok(&[("value", value)]),
            (Self::V1 { .. }, None) => self.failed("key not found"),
            (Self::V2 { .. }, Some(value)) => self.ok(&[("found", b"TRUE"), ("value", value)]),
            (Self::V2 { .. }, None) => self.ok(&[("found", b"FALSE")]),
        }
    }

    /// Writes the result of a lookup.
    pub fn port(&self, port: &[u8]) -> Bytes {
        match self {
            Self::V1 { .. } => self.ok(&[("port", port)]),
            // MPICH reads the first, Slurm the other two.
            Self::V2 { .. } => self.ok(&[("port", port), ("value", port), ("found", b"TRUE")]),
        }
    }

    /// Writes the result of a spawn.
    pub fn spawned(&self, kvs_name: &str) -> Bytes {
        match self {
            Self::V1 { .. } => self.ok(&[]),
            Self::V2 { .. } => self.ok(&[("jobid", kvs_name.as_bytes())]),
        }
    }

    fn can_carry(&self, value: &[u8]) -> bool {
        value.len() <= MAX_VALUE_BYTES
            && match self {
                // An empty value is a parse error from MPICH 4.1 on.
                Self::V1 { .. } => !value.is_empty() && memchr::memchr(b'\n', value).is_none(),
                Self::V2 { dialect: Dialect::Mpich, .. } => memchr::memchr(b';', value).is_none(),
                Self::V2 { dialect: Dialect::Slurm, .. } => true,
            }
    }

    fn write(&self, rc: &[u8], fields: &[(&str, &[u8])]) -> Bytes {
        let size: usize = fields.iter().map(|(key, value)| key.len() + value.len() + 2).sum();
        let mut out = Vec::with_capacity(size + 48);
        match self {
            Self::V1 { reply } => {
                out.extend_from_slice(b"cmd=");
                out.extend_from_slice(reply.as_bytes());
                for (key, value) in [("rc", rc)].iter().chain(fields) {
                    for part in [b" ", key.as_bytes(), b"=", value] {
                        out.extend_from_slice(part);
                    }
                }
                out.push(b'\n');
            }
            Self::V2 { request, thread, .. } => {
                for part in [&[b' '; HEADER_BYTES][..], b"cmd=", request, b"-response;"] {
                    out.extend_from_slice(part);
                }
                let thread = thread.as_deref().map(|thread| ("thrid", thread));
                for (key, value) in thread.iter().chain(fields).chain(&[("rc", rc)]) {
                    out.extend_from_slice(key.as_bytes());
                    out.push(b'=');
                    for piece in value.split_inclusive(|&byte| byte == b';') {
                        out.extend_from_slice(piece);
                        out.extend(piece.last().filter(|&&byte| byte == b';'));
                    }
                    out.push(b';');
                }
                // Both dialects read a length that is padded on the left.
                let length = (out.len() - HEADER_BYTES).to_string();
                for (slot, digit) in out[..HEADER_BYTES].iter_mut().rev().zip(length.bytes().rev())
                {
                    *slot = digit;
                }
            }
        }
        out.into()
    }
}
