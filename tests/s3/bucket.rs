//! One test's bucket, which it looks into with curl.

use std::env::var;

use crate::rig::{Client, Invocation, Sandbox, skip};

pub const VARIABLES: [&str; 3] = ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY", "AWS_ENDPOINT_URL"];

pub struct Bucket {
    pub sandbox: Sandbox,
    pub name: String,
}

impl Bucket {
    /// Makes a bucket. Outside scripts/with-s3, it skips the test and returns `None`.
    pub fn new() -> Option<Self> {
        if var("MPICTL_TEST_S3").is_err() {
            skip("it runs under scripts/with-s3");
            return None;
        }
        let bucket = Self { sandbox: Sandbox::new(), name: format!("t{}", fastrand::u64(..)) };
        bucket.curl("--request PUT", "").succeed();
        Some(bucket)
    }

    /// Prepares `mpictl run` with the server's variables. In `words`, `@` stands for the bucket's name.
    pub fn run<'a>(&self, client: &Client<'a>, words: &str) -> Invocation<'a> {
        let run = client.run(&words.replace('@', &self.name));
        VARIABLES.into_iter().fold(run, |run, name| run.env(name, var(name).unwrap()))
    }

    pub fn put(&self, key: &str, content: impl AsRef<[u8]>) {
        self.sandbox.write("upload", content);
        self.curl("--upload-file upload", &format!("/{key}")).succeed();
    }

    /// Reads an object. One that is missing gives `None`.
    pub fn get(&self, key: &str) -> Option<String> {
        Some(self.curl("", &format!("/{key}")).finish())
            .filter(|it| it.code == 0)
            .map(|it| it.text())
    }

    /// Lists the first thousand keys, with a space between.
    pub fn keys(&self) -> String {
        let listing = self.curl("", "?list-type=2").succeed();
        let keys = listing.split("<Key>").skip(1).map(|rest| rest.split_once('<').unwrap().0);
        keys.collect::<Vec<_>>().join(" ")
    }

    /// Tells whether an upload to this key is neither completed nor aborted.
    pub fn has_open_upload(&self, key: &str) -> bool {
        self.curl("", &format!("?prefix={}&uploads=", key.replace('/', "%2F")))
            .succeed()
            .contains("<Upload>")
    }

    pub fn curl(&self, options: &str, path: &str) -> Invocation<'_> {
        let [id, secret, endpoint] = VARIABLES.map(|name| var(name).unwrap());
        let signed =
            "--aws-sigv4 aws:amz:us-east-1:s3 --header x-amz-content-sha256:UNSIGNED-PAYLOAD";
        let curl = self
            .sandbox
            .command(&format!("curl --silent --fail {signed} --user {id}:{secret} {options}"));
        curl.arg(format!("{endpoint}/{}{path}", self.name))
    }
}
