//! Turns an error of the S3 library into a short cause. A server's whole answer is never shown, since
//! it may repeat the request with its session token.

use object_store::RetryError;
use object_store::client::{HttpError, HttpErrorKind};

use crate::{Error, ErrorKind};

const CHECK_SERVER: &str = "check that the S3 server is up, and AWS_ENDPOINT_URL";

impl From<object_store::Error> for Error {
    fn from(error: object_store::Error) -> Self {
        let chain = || {
            std::iter::successors(Some(&error as &dyn std::error::Error), |error| (*error).source())
        };
        let root_cause = chain().last().map(ToString::to_string).unwrap_or_default();
        let answer = chain().find_map(|error| error.downcast_ref::<RetryError>());
        let transport = chain().find_map(|error| error.downcast_ref::<HttpError>());
        match (answer.and_then(|it| Some((it.status()?, it.body()))), transport) {
            (Some((status, body)), _) => of_answer(status.as_u16(), body.unwrap_or_default()),
            (None, Some(_)) if root_cause.contains("certificate") => {
                Self::other(format!("{root_cause}; name the server's CA in AWS_CA_BUNDLE"))
            }
            (None, Some(it)) if it.kind() == HttpErrorKind::InvalidRequest => {
                Self::other(format!("{root_cause}; check AWS_ENDPOINT_URL"))
            }
            (None, Some(_)) => {
                Self::new(ErrorKind::Temporary, format!("{root_cause}; {CHECK_SERVER}"))
            }
            // Only a redirect has neither a status nor a failure of the connection.
            (None, None) if answer.is_some() => {
                Self::other("its bucket is in another region; set AWS_REGION")
            }
            (None, None) => Self::other(root_cause),
        }
    }
}

/// Explains an answer from its HTTP status and its XML.
fn of_answer(status: u16, body: &str) -> Error {
    let document = roxmltree::Document::parse(body).ok();
    let field = |name| document.as_ref()?.descendants().find(|it| it.has_tag_name(name))?.text();
    let code = field("Code").unwrap_or_default();
    let said = format!("S3 answers {status} {code}");
    let said = [said.trim_end()].into_iter().chain(field("Message")).collect::<Vec<_>>().join(": ");
    let said = format!("{:.300}", said.trim_end_matches('.'));
    match (status, code) {
        (_, "NoSuchBucket") => Error::other("its bucket does not exist"),
        (404, _) => Error::new(ErrorKind::NotFound, "it does not exist"),
        (304 | 412, _) => Error::new(ErrorKind::AlreadyExists, "it already exists"),
        (416, _) => Error::size_changed(),
        (401 | 403, _) => Error::other(format!("{said}; check your AWS credentials")),
        (408 | 409 | 429 | 500 | 502..=504, _)
        | (_, "InternalError" | "SlowDown" | "RequestTimeout") => {
            Error::new(ErrorKind::Temporary, said)
        }
        _ => Error::other(said),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_code_and_the_message_of_an_answer_are_shown() {
        let body = "<Error><Code>SignatureDoesNotMatch</Code><Message>No.</Message>\
                    <CanonicalRequest>x-amz-security-token:secret</CanonicalRequest></Error>";
        assert_eq!(
            of_answer(403, body).to_string(),
            "S3 answers 403 SignatureDoesNotMatch: No; check your AWS credentials"
        );
        assert_eq!(of_answer(503, "<html>busy").kind(), ErrorKind::Temporary);
    }
}
