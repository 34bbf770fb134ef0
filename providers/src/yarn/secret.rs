//! A container's secret. It travels in Hadoop's credentials, because YARN copies a container's
//! command and environment into its logs.

use serde::de::DeserializeOwned;

use super::Error;
use super::java::variable;

/// The name under which `Storage.java` files the secret.
const ALIAS: &[u8] = b"mpictl";

/// Reads the secret of the container that this process is in.
pub fn of_container<T: DeserializeOwned>() -> Result<T, Error> {
    let failed = |cause: &dyn std::fmt::Display| {
        Error::Setup(format!("cannot read the container's credentials: {cause}"))
    };
    let path = variable("HADOOP_TOKEN_FILE_LOCATION")
        .ok_or_else(|| failed(&"only YARN can run this command"))?;
    let file = std::fs::read(path).map_err(|error| failed(&error))?;
    let secret = find(&file).ok_or_else(|| failed(&"they hold no secret of mpictl's"))?;
    serde_json::from_slice(secret).map_err(|_| failed(&"another version of mpictl wrote them"))
}

/// Finds our secret in a credentials file. That is in Hadoop's Writable format: tokens of five
/// fields each, and then pairs of an alias and a secret.
fn find(file: &[u8]) -> Option<&[u8]> {
    let rest = &mut file.strip_prefix(b"HDTS\0")?;
    for _ in 0..number(rest)?.checked_mul(5)? {
        field(rest)?;
    }
    for _ in 0..number(rest)? {
        if let (ALIAS, secret) = (field(rest)?, field(rest)?) {
            return Some(secret);
        }
    }
    None
}

fn field<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = number(rest)?;
    rest.split_off(..length)
}

/// Reads Hadoop's variable-length integer. A small one is a single byte. Otherwise the first byte
/// says how many follow.
fn number(rest: &mut &[u8]) -> Option<usize> {
    match *rest.split_off_first()? as i8 {
        small @ 0.. => Some(small as usize),
        marker @ -116..=-113 => {
            let bytes = rest.split_off(..(-112 - marker) as usize)?;
            Some(bytes.iter().fold(0, |number, byte| number << 8 | usize::from(*byte)))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_secret_is_found_after_tokens_and_other_secrets_and_never_in_part() {
        let secret = [7; 300];
        let file = [
            &b"HDTS\0\x01\x01a\x02id\x00\x01k\x01s\x02\x01x\x01y\x06mpictl\x8e\x01\x2c"[..],
            &secret,
        ]
        .concat();
        assert_eq!(find(&file), Some(&secret[..]));
        assert!((0..file.len()).all(|cut| find(&file[..cut]).is_none()));
        for (at, byte) in
            (0..file.len()).flat_map(|at| [0, 0x7f, 0x80, 0x8c, 0xff].map(|byte| (at, byte)))
        {
            let mut damaged = file.clone();
            damaged[at] = byte;
            assert!(find(&damaged).is_none_or(|found| found.len() <= secret.len()));
        }
    }
}
