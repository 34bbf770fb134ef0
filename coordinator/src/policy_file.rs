//! Reads the file of `coordinator --policy`, and keeps a copy of the last good one in the state directory.

use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use mpictl_common::spec::MIN_MEMORY;
use mpictl_common::text_file::{self, FileError};
use mpictl_common::units::{Size, parse_duration};
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use crate::cluster::{Order, Rules, UserRules};

const USER_KEYS: &str =
    "default-timeout, max-timeout, default-mem-per-rank, max-cores, max-queued and oversubscribe";

/// A mistake, with the offset in the file at which it is.
type Mistake = (usize, String);

pub struct PolicyFile {
    path: PathBuf,
    copy: PathBuf,
}

impl PolicyFile {
    pub fn new(path: PathBuf, state_dir: &Path) -> Self {
        Self { path, copy: state_dir.join("last-policy.toml") }
    }

    /// Reads the file for a coordinator that starts. If it is bad, its last good version is taken, since
    /// running jobs need their coordinator back.
    pub fn read_or_recall(&self) -> Result<Rules, FileError> {
        self.read().or_else(|error| {
            let copy =
                text_file::read(&self.copy).ok().filter(|it| it.starts_with(&self.heading()));
            let Some(rules) = copy.and_then(|text| parse(&text).ok()) else { return Err(error) };
            tracing::error!("{error}; the last good policy stays in force");
            Ok(rules)
        })
    }

    pub fn read(&self) -> Result<Rules, FileError> {
        let text = text_file::read(&self.path)?;
        let rules = parse(&text).map_err(|(offset, cause)| {
            let line = text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1;
            FileError::at(&self.path, line, cause)
        })?;
        if let Err(error) = self.keep_copy(&text) {
            tracing::warn!(%error, "cannot keep a copy of the policy");
        }
        Ok(rules)
    }

    fn keep_copy(&self, text: &str) -> std::io::Result<()> {
        let mut file = tempfile::NamedTempFile::new_in(self.copy.with_file_name(""))?;
        write!(file, "{}{text}", self.heading())?;
        file.as_file().sync_all()?;
        Ok(file.persist(&self.copy).map(drop)?)
    }

    fn heading(&self) -> String {
        format!("# The last good version of {:?}.\n", self.path)
    }
}

fn parse(text: &str) -> Result<Rules, Mistake> {
    let table = DeTable::parse(text)
        .map_err(|error| (error.span().map_or(0, |span| span.start), error.message().to_owned()))?;
    let (mut rules, mut users) = (Rules::default(), None);
    for (key, value) in entries(table.get_ref())? {
        match (key.as_str(), value.get_ref().as_table()) {
            ("order", _) => rules.order = read(value, order)?,
            ("users", Some(table)) => users = Some(table),
            _ => set(&mut rules.general, &key, value, "order, [users.NAME], ")?,
        }
    }
    for (name, value) in users.into_iter().flatten() {
        let mistake = |cause: String| (name.span().start, cause);
        let user = name.get_ref().parse().map_err(|error| mistake(format!("{error}")))?;
        let table = value.get_ref().as_table();
        let table =
            table.ok_or_else(|| mistake(format!("write [users.{user}], and then its keys")))?;
        let mut own = rules.general;
        entries(table)?.into_iter().try_for_each(|(key, value)| set(&mut own, &key, value, ""))?;
        rules.by_user.insert(user, own);
    }
    Ok(rules)
}

/// Lists a table's values, with their keys in lower case and with hyphens.
fn entries<'a, 'i>(
    table: &'a DeTable<'i>,
) -> Result<Vec<(String, &'a Spanned<DeValue<'i>>)>, Mistake> {
    let mut all: Vec<(String, _)> = Vec::new();
    for (written, value) in table {
        let key = written.get_ref().to_ascii_lowercase().replace('_', "-");
        if all.iter().any(|(earlier, _)| *earlier == key) {
            return Err((written.span().start, format!("{key} is given twice")));
        }
        all.push((key, value));
    }
    Ok(all)
}

/// Applies one of a user's keys. `other_keys` names those that would be valid there besides.
fn set(
    rules: &mut UserRules,
    key: &str,
    value: &Spanned<DeValue<'_>>,
    other_keys: &str,
) -> Result<(), Mistake> {
    match key {
        "default-timeout" => rules.default_timeout = read(value, or_none(timeout))?,
        "max-timeout" => rules.max_timeout = read(value, or_none(timeout))?,
        "default-mem-per-rank" => rules.default_memory = read(value, or_none(memory))?,
        "max-cores" => rules.max_cores = read(value, or_none(number))?,
        "max-queued" => rules.max_queued = read(value, or_none(number))?,
        "oversubscribe" => {
            let allows =
                read(value, |text| text.parse::<bool>().map_err(|_| "write true or false".into()))?;
            rules.forbids_oversubscribing = !allows;
        }
        _ => {
            let cause = format!("there is no key {key:?}; there are {other_keys}{USER_KEYS}");
            return Err((value.span().start, cause));
        }
    }
    Ok(())
}

/// Parses a single value from its text in lower case, whether or not it is in quotes.
fn read<T>(
    value: &Spanned<DeValue<'_>>,
    parse: impl Fn(&str) -> Result<T, String>,
) -> Result<T, Mistake> {
    let text = match value.get_ref() {
        DeValue::String(text) => Ok(text.trim().to_ascii_lowercase()),
        DeValue::Integer(number) if number.radix() == 10 => Ok(number.as_str().to_owned()),
        DeValue::Boolean(truth) => Ok(truth.to_string()),
        _ => Err("write one whole number, true, false, or a text in quotes".to_owned()),
    };
    text.and_then(|text| parse(&text)).map_err(|cause| (value.span().start, cause))
}

/// Lets a parser also take `none`, which lifts a limit for one user.
fn or_none<T>(parse: fn(&str) -> Result<T, String>) -> impl Fn(&str) -> Result<Option<T>, String> {
    move |text| (text != "none").then(|| parse(text)).transpose()
}

fn order(text: &str) -> Result<Order, String> {
    match text {
        "arrival" => Ok(Order::Arrival),
        "fair-share" => Ok(Order::FairShare),
        _ => Err("the order is \"arrival\" or \"fair-share\"".into()),
    }
}

fn timeout(text: &str) -> Result<Duration, String> {
    let timeout = parse_duration(text).map_err(|error| error.to_string())?;
    (timeout.as_millis() > 0).then_some(timeout).ok_or("a timeout is at least 1ms".into())
}

fn memory(text: &str) -> Result<Size, String> {
    let size = text.parse::<Size>().map_err(|error| error.to_string())?;
    let is_valid = (MIN_MEMORY.0..1 << 43).contains(&size.0);
    is_valid.then_some(size).ok_or(format!("a rank has at least {MIN_MEMORY}, and below 8 TiB"))
}

fn number(text: &str) -> Result<u64, String> {
    text.parse().map_err(|_| "write a number from 0 up, or \"none\"".into())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    fn file(dir: &Path, text: &str) -> PolicyFile {
        std::fs::write(dir.join("policy"), text).unwrap();
        PolicyFile::new(dir.join("policy"), dir)
    }

    #[test]
    fn a_users_table_overrides_the_general_keys_however_the_file_is_saved() {
        let dir = tempfile::tempdir().unwrap();
        let clean = "order = 'fair-share'\nmax-cores = 8\nmax-timeout = '1h'\n[users.Big]\nmax-cores = 'none'";
        let saved = "\u{feff}# lab\r\n\r\nOrder\t= \"Fair-Share\"\r\nMAX_CORES = '8'\r\nmax-timeout = 3600\r\n\
                     [Users.Big]\r\nmax-cores = 'None' # yes\r\n";
        let rules = file(dir.path(), clean).read().unwrap();
        assert_eq!(file(dir.path(), saved).read().unwrap(), rules);
        assert_eq!((rules.order, rules.general.max_cores), (Order::FairShare, Some(8)));
        assert_eq!(
            *rules.of(&"Big".parse().unwrap()),
            UserRules { max_cores: None, ..rules.general }
        );
    }

    #[test]
    fn a_bad_file_is_refused_with_its_line_and_the_last_good_one_is_recalled() {
        let dir = tempfile::tempdir().unwrap();
        assert!(file(dir.path(), "nonsense").read_or_recall().is_err());
        let good = file(dir.path(), "max-queued = 3").read().unwrap();
        for (bad, cause) in [
            ("max-core = 1", "no key \"max-core\""),
            ("max-cores = -1", "from 0 up"),
            ("max-cores = 1.5", "whole number"),
            ("order = 'random'", "fair-share"),
            ("max-timeout = 'soon'", "not a duration"),
            ("default-mem-per-rank = 512", "binary unit"),
            ("oversubscribe = 'maybe'", "true or false"),
            ("users = { 'a b' = {} }", "not a user name"),
            ("users.a.order = 'arrival'", "no key \"order\""),
            ("max_queued = 2", "twice"),
            ("max-cores =", ""),
        ] {
            let file = file(dir.path(), &format!("max-queued = 1\n\n{bad}\n"));
            let error = file.read().unwrap_err().to_string();
            assert!(error.contains("policy:3: ") && error.contains(cause), "{bad}: {error}");
            assert_eq!(file.read_or_recall().unwrap(), good);
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn a_mistake_lies_within_the_text(
            text in r#"((order|max-cores|max-timeout|users\.a\.max-queued) ?= ?("[a-z1é]{0,4}"|[0-9]{1,22}|\[\])\n|\[users\]\n){0,4}"#,
        ) {
            prop_assert!(parse(&text).err().is_none_or(|(at, cause)| at <= text.len() && !cause.is_empty()));
        }
    }
}
