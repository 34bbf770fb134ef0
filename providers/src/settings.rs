//! Providers' settings, from `config.toml` files and `--set`. Later sources replace earlier ones.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::io::{ErrorKind, Read};
use std::path::Path;

use mpictl_common::units::Size;

/// A larger file is refused. A real one has a few lines.
const MAX_FILE_BYTES: u64 = 1 << 20;

/// A mistake in a setting, with the file and line or the option that it came from.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("{origin}: {cause}")]
pub struct SettingsError {
    origin: String,
    cause: String,
}

/// The values of all providers' settings, as text.
#[derive(Debug, Clone)]
pub struct Settings {
    known: Vec<&'static str>,
    /// Holds each key's value, and where that came from.
    values: BTreeMap<&'static str, (String, String)>,
}

impl Settings {
    /// Makes empty settings. `known` holds the keys of every provider, since one file may serve
    /// several.
    pub fn new(known: impl IntoIterator<Item = &'static str>) -> Self {
        Self { known: known.into_iter().collect(), values: BTreeMap::new() }
    }

    /// Adds the settings of a TOML file, if it exists. `[yarn]` and then `queue = "a"` is the same
    /// as `yarn.queue = "a"`.
    pub fn read(&mut self, path: &Path) -> Result<(), SettingsError> {
        let origin = path.display().to_string();
        let mut text = String::new();
        match std::fs::File::open(path)
            .and_then(|file| file.take(MAX_FILE_BYTES + 1).read_to_string(&mut text))
        {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            Err(error) => return Err(invalid(&origin, error)),
            Ok(length) if length as u64 > MAX_FILE_BYTES => {
                return Err(invalid(&origin, "it is larger than 1 MiB"));
            }
            Ok(_) => {}
        }
        let at = |offset: usize| {
            format!(
                "{origin}:{}",
                text.bytes().take(offset).filter(|byte| *byte == b'\n').count() + 1
            )
        };
        let table = toml::de::DeTable::parse(&text).map_err(|error| {
            invalid(&at(error.span().map_or(0, |span| span.start)), error.message())
        })?;
        let mut left: Vec<_> =
            table.get_ref().iter().map(|(key, value)| (key.get_ref().to_string(), value)).collect();
        while let Some((key, value)) = left.pop() {
            match value.get_ref().as_table() {
                Some(inner) => left.extend(
                    inner.iter().map(|(name, value)| (format!("{key}.{}", name.get_ref()), value)),
                ),
                None => self.insert(&key, flatten(value, &text), at(value.span().start))?,
            }
        }
        Ok(())
    }

    /// Takes one `--set KEY=VALUE`.
    pub fn set(&mut self, assignment: &str) -> Result<(), SettingsError> {
        let no_value = || invalid("--set", format!("{assignment:?} is not KEY=VALUE"));
        let (key, value) = assignment.split_once('=').ok_or_else(no_value)?;
        self.insert(key.trim(), value.trim().to_owned(), "--set".to_owned())
    }

    /// Returns a key's value. An empty value counts as unset, so that `--set` can undo a file.
    pub fn text(&self, key: &str) -> Option<&str> {
        self.values.get(key).map(|(value, _)| value.as_str()).filter(|value| !value.is_empty())
    }

    /// Parses a key's value, if it is set. An error names the key and where it was set.
    pub fn parse<T, E: Display>(
        &self,
        key: &str,
        parse: impl FnOnce(&str) -> Result<T, E>,
    ) -> Result<Option<T>, SettingsError> {
        let Some((value, origin)) = self.values.get(key).filter(|(value, _)| !value.is_empty())
        else {
            return Ok(None);
        };
        parse(value).map(Some).map_err(|cause| invalid(origin, format!("{key}: {cause}")))
    }

    fn insert(&mut self, key: &str, value: String, origin: String) -> Result<(), SettingsError> {
        let Some(known) = self.known.iter().find(|known| known.eq_ignore_ascii_case(key)) else {
            let section = |key: &str| key.split('.').next().map(str::to_ascii_lowercase);
            let mut near: Vec<&str> =
                self.known.iter().copied().filter(|known| section(known) == section(key)).collect();
            if near.is_empty() {
                near.clone_from(&self.known);
            }
            return Err(invalid(
                &origin,
                format!("{key:?} is not a setting; there are {}", near.join(", ")),
            ));
        };
        self.values.insert(known, (value, origin));
        Ok(())
    }
}

/// Reads an amount of memory for a container.
pub fn memory(text: &str) -> Result<Size, String> {
    let size = text.parse::<Size>().map_err(|error| error.to_string())?;
    (1 << 20..1 << 43)
        .contains(&size.0)
        .then_some(size)
        .ok_or("it must be at least 1M and below 8T".into())
}

/// Returns a TOML value as it would be written after `--set`. A list is joined by commas.
fn flatten(value: &toml::Spanned<toml::de::DeValue<'_>>, text: &str) -> String {
    match value.get_ref() {
        toml::de::DeValue::String(string) => string.to_string(),
        toml::de::DeValue::Array(items) => {
            items.iter().map(|item| flatten(item, text)).collect::<Vec<_>>().join(",")
        }
        _ => text.get(value.span()).unwrap_or_default().to_owned(),
    }
}

fn invalid(origin: &str, cause: impl Display) -> SettingsError {
    SettingsError { origin: origin.to_owned(), cause: cause.to_string() }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Settings, String> {
        let dir = tempfile::tempdir().unwrap();
        std::fs::write(dir.path().join("config.toml"), text).unwrap();
        let mut settings = Settings::new(["a.queue", "a.tags", "a.priority", "b.master"]);
        let read = settings.read(&dir.path().join("config.toml"));
        read.map(|()| settings)
            .map_err(|error| error.to_string().rsplit('/').next().unwrap().to_owned())
    }

    #[test]
    fn a_file_as_windows_saves_it_reads_like_any_other() {
        let mut settings = read("\u{feff}# site\r\nb.master = 'm'\r\n\r\n[A]\r\n\tQueue = \"q\"\r\ntags = ['x', 'y']\r\npriority = 3\r\n").unwrap();
        settings.set("b.master=").unwrap();
        assert_eq!(
            ["a.queue", "a.tags", "b.master"].map(|key| settings.text(key)),
            [Some("q"), Some("x,y"), None]
        );
        assert_eq!(settings.parse("a.priority", str::parse::<u32>), Ok(Some(3)));
    }

    #[test]
    fn a_mistake_names_its_file_and_line() {
        let unknown = read("[a]\n\nqeue = 'q'").unwrap_err();
        assert_eq!(
            unknown,
            "config.toml:3: \"a.qeue\" is not a setting; there are a.queue, a.tags, a.priority"
        );
        assert!(read("\na.queue = q").unwrap_err().starts_with("config.toml:2: "));
    }
}
