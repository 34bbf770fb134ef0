//! The library's structures, which are the same from 3.2 to 6.1, and their owned counterparts.

use std::any::Any;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::{ptr, slice};

use bytes::Bytes;

pub const BOOL: u16 = 1;
pub const STRING: u16 = 3;
const SIZE: u16 = 4;
const UINT16: u16 = 13;
const UINT32: u16 = 14;
pub const PROC: u16 = 22;
const INFO: u16 = 24;
pub const BYTE_OBJECT: u16 = 27;
const PERSISTENCE: u16 = 30;
pub const DATA_ARRAY: u16 = 39;
const RANK: u16 = 40;

/// An owned `pmix_value_t`.
#[derive(Debug, Clone, PartialEq)]
pub enum Value {
    Bool(bool),
    U16(u16),
    U32(u32),
    Size(usize),
    Rank(u32),
    Persistence(u8),
    Text(Bytes),
    Blob(Bytes),
    Proc(Box<Proc>),
    Procs(Vec<Proc>),
    /// This is only ever given to the library.
    Infos(Vec<Info>),
    /// A number that is only passed on: the code of its type, and its bytes as they lie in memory.
    Number(u16, [u8; 8]),
    /// A value of a type that the sidecar has no use for.
    Other,
}

/// An owned `pmix_info_t`: a key and its value.
pub type Info = (Bytes, Value);

/// A `pmix_proc_t`, which is PMIx's name for a process.
#[repr(C)]
#[derive(Debug, Clone, Copy, PartialEq)]
pub struct Proc {
    namespace: [u8; 256],
    pub rank: u32,
}

impl Proc {
    /// The rank that stands for a whole namespace.
    pub const WILDCARD: u32 = u32::MAX - 1;

    pub fn new(namespace: &str, rank: u32) -> Self {
        Self { namespace: padded(namespace.as_bytes()), rank }
    }

    pub fn namespace(&self) -> &CStr {
        CStr::from_bytes_until_nul(&self.namespace).unwrap_or_default()
    }
}

#[repr(C)]
#[derive(Clone, Copy)]
union Payload {
    byte: u8,
    short: u16,
    word: u32,
    size: usize,
    number: [u8; 8],
    pointer: *const c_void,
    blob: Span,
    /// The size of the largest member, an environment variable.
    room: [usize; 3],
}

#[repr(C)]
#[derive(Clone, Copy)]
struct Span {
    start: *const u8,
    length: usize,
}

#[repr(C)]
pub struct RawValue {
    kind: u16,
    payload: Payload,
}

impl Span {
    /// Copies data into a block from malloc, because the library takes some blobs for its own and
    /// leaves null in their place.
    fn allocate(data: &[u8]) -> Self {
        // SAFETY: the copy is as long as the new block, and is made only if there is one.
        unsafe {
            let start = libc::malloc(data.len()).cast::<u8>();
            let length = if start.is_null() { 0 } else { data.len() };
            ptr::copy_nonoverlapping(data.as_ptr(), start, length);
            Self { start, length }
        }
    }
}

impl Drop for RawValue {
    fn drop(&mut self) {
        if self.kind == BYTE_OBJECT {
            // SAFETY: only values from an arena are ever dropped, so this is from `allocate` or null.
            unsafe { libc::free(self.payload.blob.start.cast_mut().cast()) };
        }
    }
}

#[repr(C)]
pub struct RawInfo {
    key: [u8; 512],
    flags: u32,
    value: RawValue,
}

#[repr(C)]
pub struct RawPublished {
    publisher: Proc,
    key: [u8; 512],
    value: RawValue,
}

#[repr(C)]
pub struct RawApp {
    pub command: *const c_char,
    pub argv: *const *const c_char,
    pub env: *const *const c_char,
    pub directory: *const c_char,
    pub ranks: c_int,
    pub infos: *const RawInfo,
    pub info_count: usize,
}

#[repr(C)]
struct RawArray {
    kind: u16,
    length: usize,
    start: *const c_void,
}

/// Owns whatever the structures made through it point to.
#[derive(Default)]
pub struct Arena(Vec<Box<dyn Any>>);

impl Arena {
    pub fn keep<T: 'static>(&mut self, mut items: Vec<T>) -> *mut T {
        let start = if items.is_empty() { ptr::null_mut() } else { items.as_mut_ptr() };
        self.0.push(Box::new(items));
        start
    }

    pub fn infos(&mut self, infos: &[Info]) -> *mut RawInfo {
        let raw =
            |(key, value): &Info| RawInfo { key: padded(key), flags: 0, value: self.value(value) };
        let infos = infos.iter().map(raw).collect();
        self.keep(infos)
    }

    pub fn published(&mut self, publisher: Proc, (key, value): &Info) -> RawPublished {
        RawPublished { publisher, key: padded(key), value: self.value(value) }
    }

    fn value(&mut self, value: &Value) -> RawValue {
        let mut payload = Payload { room: [0; 3] };
        let kind;
        match value {
            Value::Bool(flag) => (kind, payload.byte) = (BOOL, u8::from(*flag)),
            Value::U16(number) => (kind, payload.short) = (UINT16, *number),
            Value::U32(number) => (kind, payload.word) = (UINT32, *number),
            Value::Size(number) => (kind, payload.size) = (SIZE, *number),
            Value::Rank(rank) => (kind, payload.word) = (RANK, *rank),
            Value::Persistence(code) => (kind, payload.byte) = (PERSISTENCE, *code),
            Value::Text(text) => {
                (kind, payload.pointer) = (STRING, self.keep([text, &b"\0"[..]].concat()).cast());
            }
            Value::Blob(data) => {
                (kind, payload.blob) = (BYTE_OBJECT, Span::allocate(data));
            }
            Value::Proc(proc) => (kind, payload.pointer) = (PROC, self.keep(vec![**proc]).cast()),
            Value::Procs(procs) => {
                let start = self.keep(procs.clone()).cast();
                let array = RawArray { kind: PROC, length: procs.len(), start };
                (kind, payload.pointer) = (DATA_ARRAY, self.keep(vec![array]).cast());
            }
            Value::Infos(infos) => {
                let array =
                    RawArray { kind: INFO, length: infos.len(), start: self.infos(infos).cast() };
                (kind, payload.pointer) = (DATA_ARRAY, self.keep(vec![array]).cast());
            }
            Value::Number(code, bytes) if number_bytes(*code).is_some() => {
                (kind, payload.number) = (*code, *bytes);
            }
            Value::Number(..) | Value::Other => kind = 0,
        }
        RawValue { kind, payload }
    }
}

/// Returns the size of a type of number, and `None` for any other type.
fn number_bytes(kind: u16) -> Option<usize> {
    match kind {
        // A byte, and the integers of 8 bits.
        2 | 7 | 12 => Some(1),
        8 | UINT16 => Some(2),
        // A pid, the integers of 32 bits, a float and a status.
        5 | 6 | 9 | 11 | UINT32 | 16 | 20 | RANK => Some(4),
        // The integers of 64 bits, and a double.
        10 | 15 | 17 => Some(8),
        SIZE => Some(size_of::<usize>()),
        _ => None,
    }
}

/// Copies text into a fixed array. It is cut short if need be, so that it always ends in NUL.
fn padded<const N: usize>(text: &[u8]) -> [u8; N] {
    let (mut array, length) = ([0; N], text.len().min(N - 1));
    array[..length].copy_from_slice(&text[..length]);
    array
}

/// # Safety
/// `start` is null, or points to `length` items that outlive the result.
pub unsafe fn items<'a, T>(start: *const T, length: usize) -> &'a [T] {
    // SAFETY: as the caller promises.
    if start.is_null() { &[] } else { unsafe { slice::from_raw_parts(start, length) } }
}

/// # Safety
/// `start` is null or a C string.
pub unsafe fn text(start: *const c_char) -> Bytes {
    // SAFETY: as the caller promises.
    let text = if start.is_null() { c"" } else { unsafe { CStr::from_ptr(start) } };
    Bytes::copy_from_slice(text.to_bytes())
}

/// # Safety
/// `start` is null, or a list of C strings that ends in null.
pub unsafe fn texts(start: *const *const c_char) -> Vec<Bytes> {
    let indices = (0..).take_while(|_| !start.is_null());
    // SAFETY: nothing past the closing null is read.
    unsafe {
        indices.map(|at| *start.add(at)).take_while(|s| !s.is_null()).map(|s| text(s)).collect()
    }
}

/// # Safety
/// `start` is null, or points to `length` infos that the library has filled in.
pub unsafe fn infos(start: *const RawInfo, length: usize) -> Vec<Info> {
    // SAFETY: as the caller promises; a value's kind says which member of its union is set.
    unsafe {
        let owned = |RawInfo { key, value: RawValue { kind, payload }, .. }: &RawInfo| {
            let value = match *kind {
                BOOL => Value::Bool(payload.byte != 0),
                PERSISTENCE => Value::Persistence(payload.byte),
                STRING => Value::Text(text(payload.pointer.cast())),
                BYTE_OBJECT => {
                    Value::Blob(items(payload.blob.start, payload.blob.length).to_vec().into())
                }
                PROC => {
                    let proc = payload.pointer.cast::<Proc>().as_ref();
                    proc.map_or(Value::Other, |proc| Value::Proc(Box::new(*proc)))
                }
                DATA_ARRAY => match payload.pointer.cast::<RawArray>().as_ref() {
                    Some(RawArray { kind: PROC, length, start }) => {
                        Value::Procs(items(start.cast::<Proc>(), *length).to_vec())
                    }
                    _ => Value::Other,
                },
                _ => number_bytes(*kind).map_or(Value::Other, |length| {
                    let mut bytes = [0; 8];
                    bytes[..length].copy_from_slice(items(ptr::from_ref(payload).cast(), length));
                    Value::Number(*kind, bytes)
                }),
            };
            (text(key.as_ptr().cast()), value)
        };
        items(start, length).iter().map(owned).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[cfg(target_pointer_width = "64")]
    fn sizes_are_those_of_the_c_headers() {
        let sizes = [
            size_of::<Proc>(),
            size_of::<RawInfo>(),
            size_of::<RawPublished>(),
            size_of::<RawApp>(),
        ];
        assert_eq!(sizes, [260, 552, 808, 56]);
    }
}
