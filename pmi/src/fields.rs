//! Gives checked access to the `key=value` pairs of one request.

use std::borrow::Cow;
use std::str::FromStr;

use bytes::Bytes;

use crate::ProtocolError;
use crate::error::within;
use crate::limits::{MAX_KEY_BYTES, MAX_VALUE_BYTES};

/// A key and its value.
pub type Field<'a> = (&'a [u8], Cow<'a, [u8]>);

/// Splits a field at its first `=`, because a value may hold more of them. If there is none, the
/// value is empty.
pub fn split(field: &[u8]) -> (&[u8], &[u8]) {
    match memchr::memchr(b'=', field) {
        Some(at) => (&field[..at], &field[at + 1..]),
        None => (field, &[]),
    }
}

/// Returns the number in a key such as `arg12`.
pub fn index(key: &[u8], prefix: &str) -> Option<usize> {
    parse(key.strip_prefix(prefix.as_bytes())?)
}

pub fn parse<T: FromStr>(text: &[u8]) -> Option<T> {
    str::from_utf8(text.trim_ascii()).ok()?.parse().ok()
}

/// The fields of one request. If a key is repeated, its first value counts.
#[derive(Clone, Copy)]
pub struct Fields<'a>(pub &'a [Field<'a>]);

impl<'a> Fields<'a> {
    pub fn get(self, name: &str) -> Option<&'a [u8]> {
        self.0.iter().find(|(key, _)| *key == name.as_bytes()).map(|(_, value)| &**value)
    }

    /// Returns a field that may be absent. An empty value counts as absent.
    pub fn optional(self, name: &str) -> Option<Bytes> {
        self.get(name).filter(|value| !value.is_empty()).map(Bytes::copy_from_slice)
    }

    pub fn required(self, name: &str) -> Result<Bytes, ProtocolError> {
        let value = self.get(name).ok_or_else(|| ProtocolError::MissingField(name.into()))?;
        Ok(Bytes::copy_from_slice(value))
    }

    /// Returns a required field that must be no longer than a key.
    pub fn key(self, name: &str) -> Result<Bytes, ProtocolError> {
        let key = self.required(name)?;
        within("a PMI key or service name", key.len(), MAX_KEY_BYTES).map(|()| key)
    }

    /// Returns a required field that must be no longer than a value.
    pub fn value(self, name: &str) -> Result<Bytes, ProtocolError> {
        let value = self.required(name)?;
        within("a PMI value or port name", value.len(), MAX_VALUE_BYTES).map(|()| value)
    }

    pub fn number<T: FromStr>(self, name: &'static str) -> Result<T, ProtocolError> {
        parse(&self.required(name)?).ok_or(ProtocolError::BadNumber(name))
    }

    /// Returns an abort's exit code, or 1 if there is none. Slurm's client sends no code, and its
    /// abort must still count.
    pub fn exit_code(self) -> i32 {
        self.number("exitcode").unwrap_or(1)
    }

    /// Returns the values of the numbered keys from `{prefix}{first}` onward. The field `count`
    /// says how many there are, and without it the list is empty.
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

    /// Reads two lists that are numbered from 0, and pairs their items.
    pub fn pairs(
        self,
        count: &'static str,
        keys: &str,
        values: &str,
    ) -> Result<Vec<(Bytes, Bytes)>, ProtocolError> {
        Ok(self.list(count, keys, 0)?.into_iter().zip(self.list(count, values, 0)?).collect())
    }
}
