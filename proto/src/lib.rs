//! The wire protocol and stored records of mpictl. The `.proto` files are the specification.

mod codec;

use std::fmt;

/// Package `mpictl.v1`.
#[allow(clippy::large_enum_variant, clippy::doc_overindented_list_items)]
pub mod v1 {
    tonic::include_proto!("mpictl.v1");
}

/// The `.proto` files as an encoded `FileDescriptorSet`, for reflection.
pub const DESCRIPTORS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/descriptors.bin"));

/// The version of the protocol that this release speaks. A coordinator serves peers of this and every
/// earlier version, and refuses those that need a later one.
pub const PROTOCOL_VERSION: u32 = 2;

/// Gives messages that hold secrets a `Debug` that shows only their name.
macro_rules! redacted {
    ($($message:ident),*) => {$(
        impl fmt::Debug for v1::$message {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                formatter.debug_struct(stringify!($message)).finish_non_exhaustive()
            }
        }
    )*};
}

redacted!(BackupHeader, EnrolRequest, CreateTokenResponse, LinkResponse, Variable);
