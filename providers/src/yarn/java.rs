//! Finds the site's Hadoop as its own tools do: through the `hadoop` script and its environment.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use tokio::process::Command;

use super::Error;

/// How to run Java with Hadoop's classes and configuration.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Java {
    pub program: PathBuf,
    pub options: Vec<String>,
    pub classpath: String,
}

impl Java {
    /// Finds Java and Hadoop on an edge node. `classpath` is the setting that replaces what `hadoop
    /// classpath` says.
    pub async fn find(classpath: Option<&str>) -> Result<Self, Error> {
        let homes = ["HADOOP_HOME", "HADOOP_PREFIX"].into_iter().filter_map(variable);
        let script =
            homes.map(|home| Path::new(&home).join("bin/hadoop")).find(|path| path.is_file());
        let script = script.unwrap_or_else(|| "hadoop".into());
        let jars = match classpath {
            Some(classpath) => classpath.to_owned(),
            None => last_line(&script, "classpath", |line| Some(line)).await.map_err(|cause| {
                Error::Setup(format!(
                    "cannot find Hadoop: `{} classpath` failed ({cause}), after a look in $HADOOP_HOME/bin and PATH; \
                     set HADOOP_HOME, or name its jars and configuration with --set yarn.classpath=...",
                    script.display()
                ))
            })?,
        };
        let named = ["YARN_CONF_DIR", "HADOOP_CONF_DIR"].into_iter().filter_map(variable);
        let classpath = named.chain([jars]).collect::<Vec<_>>().join(":");
        require_configuration(&classpath)?;
        // Many sites set JAVA_HOME only in hadoop-env.sh.
        let home = match variable("JAVA_HOME") {
            Some(home) => Some(home),
            None => last_line(&script, "envvars", |line| {
                Some(line.strip_prefix("JAVA_HOME=")?.trim_matches('\''))
            })
            .await
            .ok(),
        };
        Ok(Self { program: program(home), options: options(), classpath })
    }

    /// Finds Java and Hadoop in a container, where the NodeManager and the launch context have set
    /// the variables.
    pub fn of_container() -> Self {
        let classpath = variable("CLASSPATH").unwrap_or_default();
        Self { program: program(variable("JAVA_HOME")), options: options(), classpath }
    }
}

/// Fails unless the classpath has a yarn-site.xml. Without it, Hadoop's client would try a default
/// address for a quarter of an hour.
fn require_configuration(classpath: &str) -> Result<(), Error> {
    let mut directories: Vec<&str> = classpath
        .split(':')
        .filter(|entry| !(entry.ends_with('*') || entry.ends_with(".jar")))
        .collect();
    directories.dedup();
    if directories.iter().any(|dir| Path::new(dir).join("yarn-site.xml").is_file()) {
        return Ok(());
    }
    let searched = if directories.is_empty() {
        "any directory of the classpath".to_owned()
    } else {
        directories.join(", ")
    };
    Err(Error::Setup(format!("there is no yarn-site.xml in {searched}; set HADOOP_CONF_DIR")))
}

fn program(home: Option<String>) -> PathBuf {
    home.map_or_else(|| "java".into(), |home| Path::new(&home).join("bin/java"))
}

/// Returns the JVM's options. Java alone does not read `KRB5_CONFIG`, so that is passed on. Of
/// Hadoop's options only properties are taken, since its heap sizes are not for so small a program.
fn options() -> Vec<String> {
    let kerberos = variable("KRB5_CONFIG").map(|path| format!("-Djava.security.krb5.conf={path}"));
    let given = ["HADOOP_OPTS", "HADOOP_CLIENT_OPTS"].into_iter().filter_map(variable);
    let given = given.filter_map(|text| shlex::split(&text)).flatten();
    kerberos.into_iter().chain(given.filter(|option| option.starts_with("-D"))).collect()
}

/// Runs `hadoop COMMAND`, and returns what `pick` takes from the last line that it accepts.
async fn last_line(
    script: &Path,
    command: &str,
    pick: fn(&str) -> Option<&str>,
) -> Result<String, String> {
    let output = Command::new(script).arg(command).kill_on_drop(true).output().await;
    let output = output.map_err(|error| error.to_string())?;
    let [stdout, stderr] =
        [&output.stdout, &output.stderr].map(|bytes| String::from_utf8_lossy(bytes));
    let found = stdout.trim().lines().rev().find_map(pick).filter(|_| output.status.success());
    found.map(str::to_owned).ok_or_else(|| stderr.lines().last().unwrap_or("no output").to_owned())
}

pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}
