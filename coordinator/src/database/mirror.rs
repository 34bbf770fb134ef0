//! What a database needs of the place that holds its lasting copy, and the encryption of what goes there.

use async_trait::async_trait;
use aws_lc_rs::aead::{AES_256_GCM, Aad, NONCE_LEN, Nonce, RandomizedNonceKey};
use aws_lc_rs::hmac;
use mpictl_common::trust::Key;
use mpictl_proto::v1::StoredRow;

/// A lasting copy of a database's rows that a coordinator on another machine can take over.
#[async_trait]
pub trait Mirror: Send + Sync {
    /// Stores all of these changes, or fails and stores none. It waits for as long as the outcome is unknown.
    /// Once another coordinator has taken over, it stores nothing and never returns.
    async fn commit(&self, changes: Vec<StoredRow>) -> Result<(), String>;

    /// Whether no other coordinator can have taken over by now, as far as can be known without a write.
    fn is_ours(&self) -> bool;

    /// Says why no new work should be stored, if the mirror is nearly full.
    fn lack_of_room(&self) -> Option<String>;
}

/// Encrypts and authenticates what a mirror holds, with a key that follows from the CA's. So whoever can read the
/// mirror sees no environment, and whoever can write it cannot add a job or a user.
pub struct Cipher(RandomizedNonceKey);

impl Cipher {
    pub fn new(ca: &Key) -> Result<Self, String> {
        let secret = hmac::Key::new(hmac::HMAC_SHA256, ca.expose_der().secret_der());
        let key =
            RandomizedNonceKey::new(&AES_256_GCM, hmac::sign(&secret, b"mpictl state").as_ref());
        key.map(Self).map_err(|_| "cannot make a key for the state".to_owned())
    }

    /// Encrypts bytes. They can be decrypted only under the same name.
    pub fn encrypt(&self, name: &str, mut bytes: Vec<u8>) -> Result<Vec<u8>, String> {
        let nonce = self.0.seal_in_place_append_tag(Aad::from(name), &mut bytes);
        bytes.extend(nonce.map_err(|_| format!("cannot encrypt {name}"))?.as_ref());
        Ok(bytes)
    }

    pub fn decrypt(&self, name: &str, mut bytes: Vec<u8>) -> Result<Vec<u8>, String> {
        let nonce = Nonce::try_assume_unique_for_key(
            &bytes.split_off(bytes.len().saturating_sub(NONCE_LEN)),
        );
        let plain =
            nonce.and_then(|nonce| self.0.open_in_place(nonce, Aad::from(name), &mut bytes));
        let length =
            plain.map_err(|_| format!("{name} is damaged, or is of another cluster"))?.len();
        bytes.truncate(length);
        Ok(bytes)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_same_key_and_name_read_what_was_encrypted() {
        let (ca, other) = (Key::generate().unwrap(), Key::generate().unwrap());
        let bytes = Cipher::new(&ca).unwrap().encrypt("a", b"SECRET=1".into()).unwrap();
        assert!(memchr::memmem::find(&bytes, b"SECRET").is_none());
        let read = |ca: &Key, name, bytes: &[u8]| {
            Cipher::new(ca).unwrap().decrypt(name, bytes.into()).ok()
        };
        assert_eq!(
            read(&Key::from_pem(&ca.expose_pem()).unwrap(), "a", &bytes).unwrap(),
            b"SECRET=1"
        );
        assert_eq!(
            [read(&other, "a", &bytes), read(&ca, "b", &bytes), read(&ca, "a", &bytes[..5])],
            [None, None, None]
        );
    }
}
