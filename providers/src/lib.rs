//! Ways of getting mpictl agents started.

mod agent_host;
pub mod batch;
pub mod hosting;
pub mod kubernetes;
pub mod link;
pub mod local;
pub mod mesos;
pub mod settings;
pub mod yarn;

pub use self::agent_host::AgentHost;

/// Describes the provider's container that this process is in, or else an ordinary host.
pub fn agent_host() -> AgentHost {
    yarn::agent_host::detect(|name| std::env::var_os(name)).unwrap_or_default()
}

/// Every key of `--set` and `config.toml`.
pub fn setting_keys() -> impl Iterator<Item = &'static str> {
    [&hosting::KEYS[..], &yarn::KEYS, &mesos::KEYS, &batch::KEYS, &kubernetes::KEYS]
        .concat()
        .into_iter()
}
