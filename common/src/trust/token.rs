//! The join token, written `mpictl1:ADDRESS:KEYS`. KEYS is the hash of the CA's key followed by
//! the secret, in URL-safe base 64. It comes last, so that a token cut short is always noticed.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;

use super::{Address, KeyHash};

const PREFIX: &str = "mpictl1:";

pub type Secret = [u8; 16];

/// Has no `Display`, and its `Debug` leaves the secret out.
#[derive(Clone, PartialEq, Eq)]
pub struct JoinToken {
    address: Address,
    pin: KeyHash,
    secret: Secret,
}

/// Never quotes the text, which may hold a secret.
#[derive(Debug, Clone, Copy, PartialEq, Eq, thiserror::Error)]
pub enum TokenError {
    #[error("the join token is empty: make one with `mpictl token create`")]
    Empty,
    #[error(
        "this is not a join token, which starts with `{PREFIX}`: make one with `mpictl token create`"
    )]
    NotAToken,
    #[error("there is more than one line where a join token should be: keep only the token")]
    SeveralLines,
    #[error("the join token is cut short or altered: copy it again, whole")]
    Damaged,
}

impl JoinToken {
    pub fn new(address: Address, pin: KeyHash, secret: Secret) -> Self {
        Self { address, pin, secret }
    }

    /// The token as users pass it around, secret included.
    pub fn expose(&self) -> String {
        let keys = BASE64_URL_SAFE_NO_PAD.encode([&self.pin.0[..], &self.secret].concat());
        format!("{PREFIX}{}:{keys}", self.address)
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    /// The hash of the key of the coordinator's CA.
    pub fn pin(&self) -> KeyHash {
        self.pin
    }

    pub fn secret(&self) -> &Secret {
        &self.secret
    }

    fn parse_fields(fields: &str) -> Option<Self> {
        let (address, keys) = fields.rsplit_once(':')?;
        let keys = BASE64_URL_SAFE_NO_PAD.decode(keys).ok()?;
        let (pin, secret) = keys.split_first_chunk()?;
        Some(Self::new(address.parse().ok()?, KeyHash(*pin), secret.try_into().ok()?))
    }
}

/// Skips a byte-order mark, space, blank lines and `#` comment lines.
impl FromStr for JoinToken {
    type Err = TokenError;

    fn from_str(text: &str) -> Result<Self, TokenError> {
        let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
        let mut lines = lines.filter(|line| !line.is_empty() && !line.starts_with('#'));
        let line = lines.next().ok_or(TokenError::Empty)?;
        let fields = line.strip_prefix(PREFIX).ok_or(TokenError::NotAToken)?;
        if lines.next().is_some() {
            return Err(TokenError::SeveralLines);
        }
        Self::parse_fields(fields).ok_or(TokenError::Damaged)
    }
}

impl fmt::Debug for JoinToken {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "JoinToken({}, ..)", self.address)
    }
}
