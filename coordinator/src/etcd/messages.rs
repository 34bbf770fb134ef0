//! The few messages of etcd's v3 API that are used here, with only the fields that are used. A field that etcd has
//! in a `oneof` is optional here, which is the same on the wire.

use prost::Message;

#[derive(Clone, PartialEq, Message)]
pub struct Header {
    #[prost(int64, tag = 3)]
    pub revision: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Entry {
    #[prost(string, tag = 1)]
    pub key: String,
    #[prost(int64, tag = 2)]
    pub create_revision: i64,
    #[prost(bytes = "vec", tag = 5)]
    pub value: Vec<u8>,
    #[prost(int64, tag = 6)]
    pub lease: i64,
}

/// Names the keys from `key` up to `end`, for reading or deleting. With an empty `end`, that is `key` alone.
#[derive(Clone, PartialEq, Message)]
pub struct Range {
    #[prost(string, tag = 1)]
    pub key: String,
    #[prost(string, tag = 2)]
    pub end: String,
    /// The most entries to read. It must be 0 for deleting.
    #[prost(int64, tag = 3)]
    pub limit: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Entries {
    #[prost(message, repeated, tag = 2)]
    pub entries: Vec<Entry>,
    #[prost(bool, tag = 3)]
    pub has_more: bool,
}

#[derive(Clone, PartialEq, Message)]
pub struct Put {
    #[prost(string, tag = 1)]
    pub key: String,
    #[prost(bytes = "vec", tag = 2)]
    pub value: Vec<u8>,
    #[prost(int64, tag = 3)]
    pub lease: i64,
}

/// Exactly one field is set.
#[derive(Clone, PartialEq, Message)]
pub struct Operation {
    #[prost(message, optional, tag = 2)]
    put: Option<Put>,
    #[prost(message, optional, tag = 3)]
    delete: Option<Range>,
}

/// A test of one key for equality.
#[derive(Clone, PartialEq, Message)]
pub struct Condition {
    #[prost(int32, tag = 2)]
    target: i32,
    #[prost(string, tag = 3)]
    key: String,
    #[prost(int64, optional, tag = 5)]
    create_revision: Option<i64>,
    #[prost(bytes = "vec", optional, tag = 7)]
    value: Option<Vec<u8>>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Transaction {
    #[prost(message, repeated, tag = 1)]
    pub conditions: Vec<Condition>,
    #[prost(message, repeated, tag = 2)]
    pub operations: Vec<Operation>,
}

#[derive(Clone, PartialEq, Message)]
pub struct Outcome {
    #[prost(message, optional, tag = 1)]
    pub header: Option<Header>,
    #[prost(bool, tag = 2)]
    pub succeeded: bool,
}

/// A request whose first field is all that is needed: a lease's id or its seconds, or a revision.
#[derive(Clone, PartialEq, Message)]
pub struct Number {
    #[prost(int64, tag = 1)]
    pub value: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct Lease {
    #[prost(int64, tag = 2)]
    pub id: i64,
    /// Not above 0 if the lease has run out.
    #[prost(int64, tag = 3)]
    pub seconds: i64,
}

#[derive(Clone, PartialEq, Message)]
pub struct MemberStatus {
    #[prost(int64, tag = 9)]
    pub bytes_in_use: i64,
}

impl Range {
    pub fn key(key: String) -> Self {
        Self { key, ..Self::default() }
    }

    /// Names the keys that start with `folder`, which ends in a slash.
    pub fn under(folder: String) -> Self {
        // This character follows the slash.
        Self { end: format!("{}0", &folder[..folder.len() - 1]), key: folder, limit: 0 }
    }
}

impl Operation {
    pub fn put(key: String, value: impl Into<Vec<u8>>, lease: i64) -> Self {
        Self { put: Some(Put { key, value: value.into(), lease }), delete: None }
    }

    pub fn delete(range: Range) -> Self {
        Self { put: None, delete: Some(range) }
    }
}

impl Condition {
    /// A key that does not exist counts as created at revision 0.
    pub fn created_at(key: String, revision: i64) -> Self {
        Self { target: 1, key, create_revision: Some(revision), value: None }
    }

    pub fn has_value(key: String, value: Vec<u8>) -> Self {
        Self { target: 3, key, create_revision: None, value: Some(value) }
    }
}
