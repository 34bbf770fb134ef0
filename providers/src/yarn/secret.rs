//! A container's secret. It travels in Hadoop's credentials, because YARN copies a container's
//! command and environment into its logs.

use std::path::{Path, PathBuf};

use mpictl_common::state_dir::write_private;
use serde::de::DeserializeOwned;

use super::Error;
use super::java::variable;

/// The variable that names a credentials file.
pub const FILE_VARIABLE: &str = "HADOOP_TOKEN_FILE_LOCATION";
/// The name under which `Storage.java` files the secret.
const ALIAS: &[u8] = b"mpictl";

/// Reads the secret of the container that this process is in.
pub fn of_container<T: DeserializeOwned>() -> Result<T, Error> {
    let file = credentials()?;
    let secret = find(&file).ok_or_else(|| unreadable("they hold no secret of mpictl's"))?;
    serde_json::from_slice(secret).map_err(|_| unreadable("another version of mpictl wrote them"))
}

/// Writes a credentials file that has the container's tokens and no secret. Returns its absolute path.
pub fn write_tokens_alone(path: &Path) -> Result<PathBuf, Error> {
    let file = credentials()?;
    let secrets = secrets_in(&file).ok_or_else(|| unreadable("they are damaged"))?;
    let tokens = [&file[..file.len() - secrets.len()], &[0]].concat();
    let written =
        std::path::absolute(path).and_then(|path| write_private(&path, &tokens).map(|()| path));
    written.map_err(|error| Error::Setup(format!("cannot write {path:?}: {error}")))
}

fn credentials() -> Result<Vec<u8>, Error> {
    let path =
        variable(FILE_VARIABLE).ok_or_else(|| unreadable("only YARN can run this command"))?;
    std::fs::read(path).map_err(unreadable)
}

fn unreadable(cause: impl std::fmt::Display) -> Error {
    Error::Setup(format!("cannot read the container's credentials: {cause}"))
}

/// Returns the part of a credentials file that follows its tokens. The file is in Hadoop's Writable
/// format: a count and tokens of five fields each, and then a count and pairs of an alias and a secret.
fn secrets_in(file: &[u8]) -> Option<&[u8]> {
    let rest = &mut file.strip_prefix(b"HDTS\0")?;
    for _ in 0..number(rest)?.checked_mul(5)? {
        field(rest)?;
    }
    Some(rest)
}

/// Finds our secret in a credentials file.
fn find(file: &[u8]) -> Option<&[u8]> {
    let rest = &mut secrets_in(file)?;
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
