//! Checked access to the `key=value` pairs of one request.

use std::borrow::Cow;
use std::str::FromStr;

use bytes::Bytes;

use crate::ProtocolError;
use crate::error::within;
use crate::limits::{MAX_KEY_BYTES, MAX_VALUE_BYTES};

pub type Field<'a> = (&'a [u8], Cow<'a, [u8]>);

/// Splits at the first `=`, as values hold more of them. With none, the value is empty.
pub fn split(field: &[u8]) -> (&[u8], &[u8]) {
    match memchr::memchr(b'=', field) {
        Some(at) => (&field[..at], &field[at + 1..]),
        None => (field, &[]),
    }
}

/// The number in a key such as `arg12`.
pub fn index(key: &[u8], prefix: &str) -> Option<usize> {
    parse(key.strip_prefix(prefix.as_bytes())?)
}

pub fn parse<T: FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text.trim_ascii()).ok()?.parse().ok()
}

/// Of a repeated key, the first counts.
#[derive(Clone, Copy)]
pub struct Fields<'a>(pub &'a [Field<'a>]);

impl<'a> Fields<'a> {
    pub fn get(self, name: &str) -> Option<&'a [u8]> {
        self.0.iter().find(|(key, _)| *key == name.as_bytes()).map(|(_, value)| &**value)
    }

    /// An empty value counts as absent.
    pub fn optional(self, name: &str) -> Option<Bytes> {
        self.get(name).filter(|value| !value.is_empty()).map(Bytes::copy_from_slice)
    }

    pub fn required(self, name: &str) -> Result<Bytes, ProtocolError> {
        let value = self.get(name).ok_or_else(|| ProtocolError::MissingField(name.into()))?;
        Ok(Bytes::copy_from_slice(value))
    }

    pub fn key(self, name: &str) -> Result<Bytes, ProtocolError> {
        let key = self.required(name)?;
        within("a PMI key or service name", key.len(), MAX_KEY_BYTES).map(|()| key)
    }

    pub fn value(self, name: &str) -> Result<Bytes, ProtocolError> {
        let value = self.required(name)?;
        within("a PMI value or port name", value.len(), MAX_VALUE_BYTES).map(|()| value)
    }

    pub fn number<T: FromStr>(self, name: &'static str) -> Result<T, ProtocolError> {
        parse(&self.required(name)?).ok_or(ProtocolError::BadNumber(name))
    }

    /// Slurm's client sends no code, and an abort must not be lost for want of one.
    pub fn exit_code(self) -> i32 {
        self.number("exitcode").unwrap_or(1)
    }

    /// The values of `{prefix}{first}` onward, as many as the field `count` says; none without it.
    pub fn list(
        self,
        count: &'static str,
        prefix: &str,
        first: usize,
    ) -> Result<Vec<Bytes>, ProtocolError> {
        let length: usize = if self.get(count).is_some() { self.number(count)? } else { 0 };
        if length > self.0.len() {
            return Err(ProtocolError::BadNumber(count));
        }
        let mut values = vec![None; length];
        for (key, value) in self.0 {
            let slot = index(key, prefix).and_then(|n| values.get_mut(n.checked_sub(first)?));
            if let Some(slot) = slot {
                slot.get_or_insert_with(|| Bytes::copy_from_slice(value));
            }
        }
        let missing = |n| ProtocolError::MissingField(format!("{prefix}{n}"));
        values.into_iter().zip(first..).map(|(value, n)| value.ok_or_else(|| missing(n))).collect()
    }

    /// Two lists that count from 0, side by side.
    pub fn pairs(
        self,
        count: &'static str,
        keys: &str,
        values: &str,
    ) -> Result<Vec<(Bytes, Bytes)>, ProtocolError> {
        Ok(self.list(count, keys, 0)?.into_iter().zip(self.list(count, values, 0)?).collect())
    }
}
