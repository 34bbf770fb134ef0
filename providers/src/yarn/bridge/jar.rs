//! The bridge as a jar, which a distributed binary carries. Any other compiles it against the site's own
//! Hadoop on first use.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};

use mpictl_storage::CachedFile;
use tokio::process::Command;

use crate::yarn::Error;
use crate::yarn::java::Java;

/// The jar that `MPICTL_BRIDGE_JAR` named when this program was built. It is empty if that was unset.
const CARRIED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/bridge.jar"));

const SOURCES: [(&str, &str); 5] = [
    ("Bridge.java", include_str!("Bridge.java")),
    ("Master.java", include_str!("Master.java")),
    ("SchedulerPage.java", include_str!("SchedulerPage.java")),
    ("Storage.java", include_str!("Storage.java")),
    ("Submitter.java", include_str!("Submitter.java")),
];

const REMEDY: &str =
    "use the mpictl of scripts/dist, install a JDK, or name a jar in yarn.bridge-jar";

/// Returns a number that is different for each version of the bridge.
pub fn sources_key() -> u64 {
    let mut key = DefaultHasher::new();
    SOURCES.hash(&mut key);
    key.finish()
}

/// Returns the bridge's jar in `cache`, and first makes it if it is missing or damaged. Runs that do so
/// at the same time each put a whole jar in place.
pub async fn jar_in(cache: &Path, java: &Java) -> Result<PathBuf, Error> {
    let mut key = DefaultHasher::new();
    (SOURCES, CARRIED.len(), &java.classpath).hash(&mut key);
    let key = format!("yarn-bridge-{:016x}", key.finish());
    let cached = CachedFile { dir: cache.to_owned(), key, extension: "jar" };
    if let Some(jar) = cached.find() {
        return Ok(jar);
    }
    let unwritable =
        |cause| Error::Setup(format!("cannot write in {cache:?}: {cause}; set XDG_CACHE_HOME"));
    if let jar @ [_, ..] = CARRIED {
        return cached.keep(jar).map_err(unwritable);
    }
    std::fs::create_dir_all(cache).map_err(unwritable)?;
    let work = tempfile::tempdir_in(cache).map_err(unwritable)?;
    for (name, source) in SOURCES {
        std::fs::write(work.path().join(name), source).map_err(unwritable)?;
    }
    // For Java 8, since the workers' Java may be older than this host's.
    let mut javac = tool(java, "javac");
    javac.args(["-source", "8", "-target", "8", "-nowarn", "-proc:none", "-d", ".", "-cp"]);
    run(javac.arg(&java.classpath).args(SOURCES.map(|(name, _)| name)), work.path()).await?;
    run(tool(java, "jar").args(["cf", "bridge.jar", "mpictl"]), work.path()).await?;
    let jar = std::fs::read(work.path().join("bridge.jar"));
    jar.and_then(|jar| cached.keep(&jar)).map_err(unwritable)
}

/// Builds the command for a tool of the JDK, which is looked for beside `java` and then in PATH.
fn tool(java: &Java, name: &str) -> Command {
    let beside = java.program.with_file_name(name);
    let mut command = Command::new(if beside.is_file() { beside } else { name.into() });
    command.args(["-J-XX:+UseSerialGC", "-J-XX:TieredStopAtLevel=1"]).kill_on_drop(true);
    command
}

async fn run(command: &mut Command, dir: &Path) -> Result<(), Error> {
    let program = command.as_std().get_program().to_owned();
    let cause = match command.current_dir(dir).output().await {
        Ok(output) if output.status.success() => return Ok(()),
        Ok(output) => {
            let stderr = String::from_utf8_lossy(&output.stderr);
            let first = stderr.lines().find(|line| line.contains("error"));
            first.map_or_else(|| output.status.to_string(), str::to_owned)
        }
        Err(error) => error.to_string(),
    };
    Err(Error::Setup(format!("cannot compile the Java bridge with {program:?}: {cause}; {REMEDY}")))
}
