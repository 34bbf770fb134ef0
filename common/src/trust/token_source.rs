//! Reads a join token from a file, from standard input or from the environment.

use std::io::{self, BufRead, Read};
use std::path::Path;

use super::JoinToken;
use crate::text_file;

/// How much input is searched for a token.
const MAX_INPUT_BYTES: u64 = 64 << 10;

/// Its text says where the token was looked for, and what was wrong.
#[derive(Debug, thiserror::Error)]
#[error("cannot read a token from {0}")]
pub struct TokenSourceError(String);

/// Reads the token from `file`, where `-` is standard input, or else from `MPICTL_TOKEN`. Returns
/// `None` if neither is given. `remedy` ends the error about a file that holds no token.
pub fn read_token(
    file: Option<&Path>,
    remedy: &str,
) -> Result<Option<JoinToken>, TokenSourceError> {
    let (origin, line) = match file {
        Some(path) if path == Path::new("-") => {
            ("standard input".into(), first_line(io::stdin().lock()))
        }
        Some(path) => {
            let text =
                text_file::read(path).map_err(|error| TokenSourceError(error.to_string()))?;
            (path.display().to_string(), first_line(text.as_bytes()))
        }
        None => match std::env::var_os("MPICTL_TOKEN").filter(|text| !text.is_empty()) {
            Some(text) => ("MPICTL_TOKEN".into(), Ok(Some(text.to_string_lossy().into_owned()))),
            None => return Ok(None),
        },
    };
    let token = match line {
        Ok(Some(line)) => line.parse::<JoinToken>().map_err(|error| error.to_string()),
        Ok(None) => Err(format!("there is none; {remedy}")),
        Err(error) => Err(error.to_string()),
    };
    token.map(Some).map_err(|cause| TokenSourceError(format!("{origin}: {cause}")))
}

/// Returns the first line that is neither blank nor a comment. It does not wait for the end of the
/// input.
fn first_line(input: impl BufRead) -> io::Result<Option<String>> {
    for line in Read::take(input, MAX_INPUT_BYTES).lines() {
        let line = line?;
        let line = line.trim_start_matches('\u{feff}').trim();
        if !line.is_empty() && !line.starts_with('#') {
            return Ok(Some(line.to_owned()));
        }
    }
    Ok(None)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_file_may_be_saved_by_any_editor() {
        let text = "\u{feff}# for rack 1\r\n\r\n\tTOKEN \r\nrest";
        assert_eq!(first_line(text.as_bytes()).unwrap().as_deref(), Some("TOKEN"));
        assert_eq!(first_line(&b"\n# nothing\n"[..]).unwrap(), None);
        assert_eq!(first_line(io::BufReader::new(io::repeat(b'\n'))).unwrap(), None);
    }
}
