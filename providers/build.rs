//! Puts the compiled bridge to YARN in the binary, if `MPICTL_BRIDGE_JAR` names one.

use std::path::PathBuf;
use std::{env, fs, io};

fn main() -> io::Result<()> {
    println!("cargo::rerun-if-env-changed=MPICTL_BRIDGE_JAR");
    let jar = match env::var_os("MPICTL_BRIDGE_JAR").map(PathBuf::from) {
        Some(path) => {
            println!("cargo::rerun-if-changed={}", path.display());
            fs::read(path)?
        }
        None => Vec::new(),
    };
    fs::write(PathBuf::from(env::var_os("OUT_DIR").unwrap_or_default()).join("bridge.jar"), jar)
}
