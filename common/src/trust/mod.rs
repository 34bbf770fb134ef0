//! How a peer comes to trust a coordinator, and proves who it is.
//!
//! A joiner makes a [`Key`], and [`enrol`] trades a [`JoinToken`] for [`Credentials`], with which
//! [`Route::Tls`](crate::transport::Route::Tls) connects. The coordinator is recognised by the key
//! of its CA, never by the address that was dialled.

mod address;
mod announcement;
pub mod certificate;
mod credentials;
mod dial;
mod enrol;
mod idle;
mod key;
mod locator;
mod renewal;
pub mod tls;
mod token;
mod token_source;
mod tunnel;

pub use address::{Address, AddressError, DEFAULT_PORT};
pub use announcement::Announcement;
pub use credentials::{Credentials, CredentialsError};
pub(crate) use dial::{connect, connect_with};
pub use enrol::{enrol, enrol_speaking, enrol_through};
pub use idle::IdleConnection;
pub use key::{Key, KeyHash};
pub use locator::Locator;
pub use token::{JoinToken, Secret, TokenError};
pub use token_source::{TokenSourceError, read_token};
pub use tunnel::{ByteStream, Tunnel};
