//! Ways of getting mpictl agents started.

pub mod batch;
pub mod hosting;
pub mod kubernetes;
pub mod link;
pub mod local;
pub mod mesos;
pub mod settings;
pub mod yarn;

/// Every key of `--set` and `config.toml`.
pub fn setting_keys() -> impl Iterator<Item = &'static str> {
    [&hosting::KEYS[..], &yarn::KEYS, &mesos::KEYS, &batch::KEYS, &kubernetes::KEYS]
        .concat()
        .into_iter()
}
