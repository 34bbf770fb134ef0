//! The join token, written `mpictl1:ADDRESS:KEYS`. KEYS is the hash of the CA's key followed by
//! the secret, in URL-safe base 64. It comes last, so that a token cut short is always noticed.

use std::fmt;
use std::str::FromStr;

use base64::Engine;
use base64::prelude::BASE64_URL_SAFE_NO_PAD;

use super::{Address, KeyHash};

const PREFIX: &str = "mpictl1:";

/// The random part of a token, which proves to the coordinator that the joiner was invited.
pub type Secret = [u8; 16];

/// What a new peer needs in order to enrol: the coordinator's address, the hash of its CA's key,
/// and a secret. It has no `Display`, and its `Debug` leaves the secret out.
#[derive(Clone, PartialEq, Eq)]
pub struct JoinToken {
    address: Address,
    pin: KeyHash,
    secret: Secret,
}

/// Why some text is not a join token. The error never quotes the text, which may hold a secret.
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

    /// Writes the token as users pass it around, secret included.
    pub fn expose(&self) -> String {
        let keys = BASE64_URL_SAFE_NO_PAD.encode([&self.pin.0[..], &self.secret].concat());
        format!("{PREFIX}{}:{keys}", self.address)
    }

    pub fn address(&self) -> &Address {
        &self.address
    }

    /// Returns the hash of the key of the coordinator's CA.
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

/// Reads a token. It skips a byte-order mark, white space, blank lines and `#` comment lines.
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

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn tokens() -> impl Strategy<Value = JoinToken> {
        let address = r"(([a-z0-9.-]{1,20}|\[fd00::[1-9a-f]{1,4}\])(:[1-9][0-9]{0,3})?,){1,3}";
        (address, any::<[u8; 32]>(), any::<Secret>()).prop_map(|(address, pin, secret)| {
            JoinToken::new(address.trim_end_matches(',').parse().unwrap(), KeyHash(pin), secret)
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn tokens_read_back_as_editors_save_them(
            token in tokens(),
            before in "\u{feff}?(# note\r\n)?[ \t\r\n]{0,3}",
            after in "[ \t\r\n]{0,3}",
        ) {
            let text = token.expose();
            prop_assert_eq!(format!("{token:?}"), format!("JoinToken({}, ..)", token.address()));
            prop_assert_eq!(format!("{text}\n{text}").parse::<JoinToken>(), Err(TokenError::SeveralLines));
            prop_assert_eq!(format!("{before}{text}{after}").parse(), Ok(token));
        }

        #[test]
        fn a_token_cut_short_is_refused(token in tokens(), cut: prop::sample::Index) {
            let text = token.expose();
            prop_assert!(text[..cut.index(text.len())].parse::<JoinToken>().is_err());
        }

        #[test]
        fn an_altered_token_is_refused_or_reads_back(token in tokens(), at: prop::sample::Index, extra: char) {
            let mut text = token.expose();
            text.insert(at.index(text.len()), extra);
            if let Ok(altered) = text.parse::<JoinToken>() {
                prop_assert_eq!(altered.secret(), token.secret());
                prop_assert_eq!(altered.expose().parse(), Ok(altered));
            }
        }
    }
}
