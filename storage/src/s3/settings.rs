//! Works out how to reach S3, from the `AWS_*` variables and the profile that they choose.

use std::collections::{BTreeMap, HashMap};
use std::path::{Path, PathBuf};
use std::time::Duration;

use configparser::ini::Ini;
use mpictl_common::text_file::{self, FileError};
use object_store::aws::{AmazonS3, AmazonS3Builder, AmazonS3ConfigKey};
use object_store::{Certificate, ClientOptions, HeaderMap, RetryConfig};

use crate::{Error, Variables};

const KEY_ID: &str = "AWS_ACCESS_KEY_ID";
const REGION: &str = "AWS_REGION";
const ENDPOINT: &str = "AWS_ENDPOINT_URL";
const CA_BUNDLE: &str = "AWS_CA_BUNDLE";
/// The variables of one set of keys. A profile has them under the same names in lower case.
const KEYS: [&str; 3] = [KEY_ID, "AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN"];
/// Each of these variables leads the library to credentials by itself.
const SOURCES: [&str; 4] = [
    KEY_ID,
    "AWS_WEB_IDENTITY_TOKEN_FILE",
    "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
    "AWS_CONTAINER_CREDENTIALS_FULL_URI",
];
/// A profile with one of these keys gets its credentials in a way that only Amazon's own tools know.
const INDIRECT_KEYS: [&str; 4] = ["role_arn", "sso_session", "sso_start_url", "credential_process"];
/// Holds the submitter's settings on a node, as JSON. Nothing else is read there.
const FOR_NODES: &str = "MPICTL_S3_SETTINGS";
/// Holds the content of the CA bundle in those, if it is no larger than this.
const CA_CONTENT: (&str, usize) = ("CA_CONTENT", 64 << 10);
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);

/// The `AWS_*` variables, with what the profile adds to them. It has no `Debug`, since it holds keys.
pub struct Settings(BTreeMap<String, String>);

impl Settings {
    /// Reads the settings from an environment. A variable wins over the profile.
    pub fn read(environment: impl Iterator<Item = (String, String)>) -> Result<Self, Error> {
        let mut all: BTreeMap<_, _> = environment.filter(|(_, value)| !value.is_empty()).collect();
        if let Some(json) = all.get(FOR_NODES) {
            return serde_json::from_str(json)
                .map(Self)
                .or(Err(Error::other("the job's S3 settings are damaged")));
        }
        let home = all.remove("HOME").map(PathBuf::from);
        all.retain(|name, _| name.starts_with("AWS_"));
        let chosen = all.remove("AWS_PROFILE").or(all.remove("AWS_DEFAULT_PROFILE"));
        let name = chosen.as_deref().unwrap_or("default");
        let mut profile = HashMap::new();
        for (variable, usual, prefix) in [
            ("AWS_CONFIG_FILE", "config", "profile "),
            ("AWS_SHARED_CREDENTIALS_FILE", "credentials", ""),
        ] {
            let path = all.remove(variable).map(PathBuf::from);
            if let Some(path) = path.or_else(|| Some(home.as_ref()?.join(".aws").join(usual))) {
                profile.extend(read_section(&path, prefix, name).map_err(Error::other)?);
            }
        }

        let mut settings = Self(all);
        if let Some(region) = settings.0.remove("AWS_DEFAULT_REGION") {
            settings.0.entry(REGION.into()).or_insert(region);
        }
        for (variable, key) in
            [(REGION, "region"), (ENDPOINT, "endpoint_url"), (CA_BUNDLE, "ca_bundle")]
        {
            if let Some(value) = profile.get(key) {
                settings.0.entry(variable.into()).or_insert_with(|| value.clone());
            }
        }
        if settings.has_credentials() {
            return Ok(settings);
        }
        if let Some(key) = INDIRECT_KEYS.iter().find(|key| profile.contains_key(**key)) {
            return Err(Error::other(format!(
                "the AWS profile {name:?} uses {key}; first run \
                 eval \"$(aws configure export-credentials --format env)\""
            )));
        }
        let of_profile = |it: &str| Some((it.to_owned(), profile.get(&it.to_lowercase())?.clone()));
        settings.0.retain(|name, _| !KEYS.contains(&name.as_str()));
        settings.0.extend(KEYS.into_iter().filter_map(of_profile));
        match chosen {
            _ if settings.has_credentials() => Ok(settings),
            Some(name) => {
                Err(Error::other(format!("there is no AWS profile {name:?} with keys in it")))
            }
            // The role of a machine is not the user's own, so it is never taken unasked.
            None if settings.is("AWS_EC2_METADATA_DISABLED", "false") => Ok(settings),
            None => Err(Error::other(
                "there are no credentials for S3; set AWS_PROFILE, or AWS_ACCESS_KEY_ID and \
                 AWS_SECRET_ACCESS_KEY, or for a public bucket AWS_SKIP_SIGNATURE=true",
            )),
        }
    }

    /// Returns a variable that gives a node the same settings, whatever files and variables it has.
    pub fn variables(&self) -> Result<Variables, Error> {
        let mut all = self.0.clone();
        all.extend(
            self.ca_bundle()?
                .filter(|pem| pem.len() <= CA_CONTENT.1)
                .map(|pem| (CA_CONTENT.0.to_owned(), pem)),
        );
        Ok(vec![(FOR_NODES.to_owned(), serde_json::to_string(&all).map_err(Error::other)?)])
    }

    /// Makes a client of one bucket, which adds `headers` to each request and retries nothing.
    pub fn client(&self, bucket: &str, headers: HeaderMap) -> Result<AmazonS3, Error> {
        let is_plain = |name: &str| self.0.get(name).is_some_and(|url| url.starts_with("http://"));
        let mut options = ClientOptions::new()
            .with_allow_http(is_plain(ENDPOINT) || is_plain("AWS_ENDPOINT_URL_S3"))
            .with_connect_timeout(CONNECT_TIMEOUT)
            .with_timeout_disabled()
            .with_default_headers(headers);
        if let Some(pem) = self.ca_bundle()? {
            let all = Certificate::from_pem_bundle(pem.as_bytes());
            let all = all.map_err(|error| Error::other(format!("{CA_BUNDLE}: {error}")))?;
            options = all.into_iter().fold(options, ClientOptions::with_root_certificate);
        }
        let mut builder = AmazonS3Builder::new().with_client_options(options);
        for (name, value) in &self.0 {
            if let Ok(key) = name.to_lowercase().parse::<AmazonS3ConfigKey>() {
                builder = builder.with_config(key, value);
            }
        }
        let retry = RetryConfig { max_retries: 0, ..RetryConfig::default() };
        let built = builder.with_bucket_name(bucket).with_retry(retry).build();
        built.map_err(|error| Error::other(format!("{error}; check the AWS_* variables")))
    }

    fn ca_bundle(&self) -> Result<Option<String>, Error> {
        let of_file = || {
            self.0.get(CA_BUNDLE).map(|path| text_file::read(Path::new(path)).map_err(Error::other))
        };
        self.0.get(CA_CONTENT.0).cloned().map(Ok).or_else(of_file).transpose()
    }

    fn has_credentials(&self) -> bool {
        SOURCES.iter().any(|name| self.0.contains_key(*name))
            || self.is("AWS_SKIP_SIGNATURE", "true")
    }

    fn is(&self, name: &str, value: &str) -> bool {
        self.0.get(name).is_some_and(|it| it.eq_ignore_ascii_case(value))
    }
}

/// Reads the section `[NAME]` or `[PREFIX NAME]` of a file, with its keys in lower case. A missing
/// file has no sections.
fn read_section(
    path: &Path,
    prefix: &str,
    name: &str,
) -> Result<HashMap<String, String>, FileError> {
    if !path.exists() {
        return Ok(HashMap::new());
    }
    let sections = Ini::new_cs().read(text_file::read(path)?);
    let sections = sections.map_err(|cause| FileError::new(path, cause))?;
    let is_wanted = |title: &str| title.strip_prefix(prefix).unwrap_or(title).trim() == name;
    let pairs =
        sections.into_iter().filter(|(title, _)| is_wanted(title)).flat_map(|(_, pairs)| pairs);
    Ok(pairs.filter_map(|(key, value)| Some((key.to_lowercase(), value?))).collect())
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONFIG: &str = "\u{feff}[default]\r\nregion = far\r\n\r\n# work\r\n[profile Work]\r\n\tRegion=near\r\n\
                          endpoint_url = http://localhost:1\r\n[profile single]\r\nsso_session = a\r\n";
    const CREDENTIALS: &str = "[Work]\nAWS_ACCESS_KEY_ID = id\naws_secret_access_key = s/e+c=\n";

    /// Returns the settings as `NAME=value` words, less `AWS_`, or the error.
    fn read(variables: &str) -> String {
        let home = tempfile::tempdir().unwrap();
        std::fs::create_dir(home.path().join(".aws")).unwrap();
        std::fs::write(home.path().join(".aws/config"), CONFIG).unwrap();
        std::fs::write(home.path().join(".aws/credentials"), CREDENTIALS).unwrap();
        let pairs = variables.split(' ').filter_map(|word| word.split_once('='));
        let pairs = pairs.map(|(name, value)| (format!("AWS_{name}"), value.to_owned()));
        match Settings::read(pairs.chain([("HOME".into(), home.path().display().to_string())])) {
            Ok(settings) => {
                let words =
                    settings.0.iter().map(|(name, value)| format!("{}={value}", &name[4..]));
                words.collect::<Vec<_>>().join(" ")
            }
            Err(error) => error.to_string(),
        }
    }

    #[test]
    fn a_variable_wins_over_the_profile_and_keys_never_mix() {
        assert_eq!(
            read("PROFILE=Work SESSION_TOKEN=stale"),
            "ACCESS_KEY_ID=id ENDPOINT_URL=http://localhost:1 REGION=near SECRET_ACCESS_KEY=s/e+c="
        );
        assert_eq!(
            read("PROFILE=Work ACCESS_KEY_ID=a DEFAULT_REGION=r ENDPOINT_URL=e"),
            "ACCESS_KEY_ID=a ENDPOINT_URL=e REGION=r"
        );
        assert_eq!(read("SKIP_SIGNATURE=TRUE"), "REGION=far SKIP_SIGNATURE=TRUE");
    }

    #[test]
    fn without_credentials_the_remedy_is_named() {
        assert!(read("").contains("set AWS_PROFILE"));
        assert!(read("PROFILE=work").contains("no AWS profile \"work\""));
        assert!(read("PROFILE=single").contains("export-credentials"));
    }
}
