//! Link settings that must hold however mpictl is built: `cargo install --git` ignores
//! `.cargo/config.toml`, and runs this.

use std::error::Error;
use std::path::PathBuf;
use std::{env, fs};

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=build.rs");
    link_the_unwinder_in()?;
    load_at_a_fixed_address()?;
    seed_from_the_kernel()
}

/// Relocating the executable costs 200 page faults in each of the two processes of a launch, which
/// is a sixth of a small one. The heap, the stacks and the libraries are still placed at random.
fn load_at_a_fixed_address() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-env-changed=MPICTL_PIE");
    if env::var("CARGO_CFG_TARGET_ENV")? == "gnu" && env::var_os("MPICTL_PIE").is_none() {
        println!("cargo::rustc-link-arg-bins=-no-pie");
    }
    Ok(())
}

/// Rust otherwise takes it from libgcc_s, the one library that it needs besides glibc's own.
fn link_the_unwinder_in() -> Result<(), Box<dyn Error>> {
    let mut compiler = cc::Build::new().try_get_compiler()?.to_command();
    let path = String::from_utf8(compiler.arg("-print-file-name=libgcc_eh.a").output()?.stdout)?;
    // A compiler that has no such file prints the bare name.
    if path.starts_with('/') && env::var("CARGO_CFG_TARGET_ENV")? == "gnu" {
        println!("cargo::rustc-link-lib=static:+whole-archive,-bundle=gcc_eh");
    }
    Ok(())
}

/// Unless it was built with `AWS_LC_SYS_NO_JITTER_ENTROPY=1`, aws-lc spends about 40 ms gathering
/// CPU jitter in each process that uses TLS, and no manifest can set that variable. It picks the
/// same source as with the variable, the kernel, on a virtual machine that may be cloned. It asks
/// whether it is on one for no other purpose, so the linker is told to answer yes.
///
/// An aws-lc that stops asking still links, and is only slow.
fn seed_from_the_kernel() -> Result<(), Box<dyn Error>> {
    let Some(prefix) = aws_lc_prefix() else { return Ok(()) };
    let question = format!("{prefix}CRYPTO_get_vm_ube_supported");
    let source = PathBuf::from(env::var("OUT_DIR")?).join("kernel_seed.c");
    fs::write(&source, format!("int __wrap_{question}(void) {{ return 1; }}\n"))?;
    for object in cc::Build::new().file(source).try_compile_intermediates()? {
        println!("cargo::rustc-link-arg={}", object.display());
    }
    println!("cargo::rustc-link-arg=-Wl,--wrap={question}");
    Ok(())
}

/// Its symbols start as its library's name does, with its version: `aws_lc_0_48_0_`.
fn aws_lc_prefix() -> Option<String> {
    let (_, library) = env::vars_os().find(|(name, _)| {
        name.to_str().is_some_and(|it| it.starts_with("DEP_AWS_LC_") && it.ends_with("_LIBCRYPTO"))
    })?;
    Some(library.to_str()?.strip_suffix("crypto")?.to_owned())
}
