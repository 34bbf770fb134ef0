//! Reads the settings in Hadoop's `*-site.xml` files, as far as a client of HDFS needs them.
//!
//! The client library can read the same files. But it follows no `xi:include`, does not expand
//! `${...}`, and refuses a mount table that has no fallback.

use std::collections::HashMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};

/// This is Hadoop's own limit on nested `${...}`.
const MAX_SUBSTITUTIONS: usize = 20;
const MAX_INCLUDE_DEPTH: usize = 8;

pub type Settings = HashMap<String, String>;

/// Returns the directory in which Hadoop's own tools would look for the settings.
pub fn conf_dir() -> PathBuf {
    let variable = |name| std::env::var_os(name).filter(|it| !it.is_empty()).map(PathBuf::from);
    let home = || Some(variable("HADOOP_HOME")?.join("etc/hadoop")).filter(|dir| dir.is_dir());
    variable("HADOOP_CONF_DIR").or_else(home).unwrap_or_else(|| "/etc/hadoop/conf".into())
}

/// Reads `core-site.xml` and `hdfs-site.xml` in `dir`. Either may be missing.
pub fn read(dir: &Path) -> Result<Settings, String> {
    let mut settings = Settings::new();
    for name in ["core-site.xml", "hdfs-site.xml"] {
        read_file(&dir.join(name), 0, &mut settings)?;
    }
    Ok(settings.iter().map(|(key, value)| (key.clone(), expand(value, &settings))).collect())
}

fn read_file(path: &Path, depth: usize, settings: &mut Settings) -> Result<(), String> {
    let unreadable = |cause: &dyn Display| format!("cannot read {}: {cause}", path.display());
    if depth > MAX_INCLUDE_DEPTH {
        return Err(unreadable(&"it includes itself"));
    }
    if !path.exists() {
        return Ok(());
    }
    let text = std::fs::read_to_string(path).map_err(|error| unreadable(&error))?;
    let options = roxmltree::ParsingOptions { allow_dtd: true, ..Default::default() };
    let document = roxmltree::Document::parse_with_options(&text, options);
    for node in document.map_err(|error| unreadable(&error))?.descendants() {
        let field = |name| {
            let child = node.children().find(|child| child.has_tag_name(name));
            Some(child?.text()?.trim().to_owned())
        };
        match (node.tag_name().name(), node.attribute("href")) {
            ("property", _) => settings.extend(field("name").zip(field("value"))),
            ("include", Some(href)) => {
                let included = path.with_file_name("").join(href.trim_start_matches("file://"));
                read_file(&included, depth + 1, settings)?;
            }
            _ => {}
        }
    }
    Ok(())
}

/// Replaces each `${key}` and `${env.NAME}` with its value, and stops at the first unknown one.
fn expand(value: &str, settings: &Settings) -> String {
    let step = |text: &String| {
        let (before, rest) = text.split_once("${")?;
        let (key, after) = rest.split_once('}')?;
        let known = match key.strip_prefix("env.") {
            Some(name) => std::env::var(name).ok(),
            None => settings.get(key).cloned(),
        };
        Some(format!("{before}{}{after}", known?))
    };
    let steps = std::iter::successors(Some(value.to_owned()), step);
    steps.take(MAX_SUBSTITUTIONS).last().unwrap_or_default()
}

/// Returns the URI that `path` stands for in a viewfs mount table. The longest link wins.
pub fn mounted(settings: &Settings, table: &str, path: &str) -> Option<String> {
    let prefix = format!("fs.viewfs.mounttable.{table}.link");
    let links = settings.iter().filter_map(|(key, target)| {
        let point = match key.strip_prefix(&prefix)? {
            "Fallback" | "MergeSlash" => "",
            rest => rest.strip_prefix('.')?.trim_end_matches('/'),
        };
        let rest = path.strip_prefix(point).filter(|it| it.is_empty() || it.starts_with('/'))?;
        Some((rest, target))
    });
    links.min_by_key(|(rest, _)| rest.len()).map(|(rest, target)| format!("{target}/{rest}"))
}

/// Parses a umask as Hadoop writes it: in octal, or as what stays allowed, as in `u=rwx,g=rx,o=`.
pub fn parse_umask(text: &str) -> Option<u32> {
    if let Ok(octal) = u32::from_str_radix(text, 8) {
        return (octal <= 0o777).then_some(octal);
    }
    let bits = |letters: &str, table: &[(char, u32)]| {
        let of = |letter| Some(table.iter().find(|(known, _)| *known == letter)?.1);
        letters.chars().try_fold(0, |all, letter| Some(all | of(letter)?))
    };
    let allowed = text.split(',').try_fold(0, |allowed, clause| {
        let (who, what) = clause.trim().split_once(['=', '+', '-'])?;
        let classes = [('u', 0o700), ('g', 0o070), ('o', 0o007), ('a', 0o777)];
        let who = bits(if who.is_empty() { "a" } else { who }, &classes)?;
        let what = bits(what, &[('r', 0o444), ('w', 0o222), ('x', 0o111)])?;
        Some(if clause.contains('-') { allowed } else { allowed | (who & what) })
    });
    Some(0o777 & !allowed?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_umask_is_octal_or_says_what_is_allowed() {
        let read = ["027", "77", "u=rwx,g=rx,o=", "a+r, u+wx", "1000", "u=z", ""].map(parse_umask);
        assert_eq!(read, [Some(0o27), Some(0o77), Some(0o27), Some(0o33), None, None, None]);
    }

    #[test]
    fn a_site_may_include_files_and_refer_to_its_own_settings() {
        let dir = tempfile::tempdir().unwrap();
        let write = |name: &str, body: String| {
            let open = "\u{feff}<configuration xmlns:xi='http://www.w3.org/2001/XInclude'>\r\n";
            std::fs::write(dir.path().join(name), format!("{open}{body}</configuration>")).unwrap()
        };
        let set = |k, v| format!("<property><name>{k}</name><value> {v} </value></property>");
        write("core-site.xml", set("nn", "a:1") + "<xi:include href='more.xml'/>");
        let links = set("fs.viewfs.mounttable.t.link./d", "hdfs://${nn}/x")
            + &set("fs.viewfs.mounttable.t.link./d/e", "hdfs://b/y");
        write("more.xml", links + &set("loop", "${loop}"));
        let settings = read(dir.path()).unwrap();
        assert_eq!(settings["loop"], "${loop}");
        let found = ["/d/f", "/d/e", "/de"].map(|path| mounted(&settings, "t", path));
        assert_eq!(found, [Some("hdfs://a:1/x//f".into()), Some("hdfs://b/y/".into()), None]);

        write("more.xml", "<property>".into());
        assert!(read(dir.path()).unwrap_err().contains("more.xml"));
    }
}
