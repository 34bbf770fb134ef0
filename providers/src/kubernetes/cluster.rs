//! Which cluster and namespace a job is in. They are chosen as `kubectl` chooses them.

use std::path::PathBuf;

use kube::config::{KubeConfigOptions, Kubeconfig};
use serde::{Deserialize, Serialize};

use super::api::Api;
use super::config::object_name;
use crate::ProviderError;
use crate::settings::{Settings, SettingsError};

/// How to reach one namespace. It holds no credentials.
#[derive(Debug, Clone, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cluster {
    /// The kubeconfig files, the first of which wins. With none, the process must be in a pod, and
    /// uses that pod's account.
    files: Vec<PathBuf>,
    /// `None` is the files' current context.
    context: Option<String>,
    /// `None` is the context's namespace.
    pub namespace: Option<String>,
    /// The API server's URL, once the cluster has been opened. Many kubeconfigs share a context's name.
    server: Option<String>,
}

impl Cluster {
    /// Reads `KUBECONFIG` and the settings. It opens no file.
    pub fn of_settings(settings: &Settings) -> Result<Self, SettingsError> {
        let named = std::env::var_os("KUBECONFIG").filter(|paths| !paths.is_empty());
        let files: Vec<_> = match named {
            Some(paths) => std::env::split_paths(&paths).collect(),
            None => {
                std::env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect()
            }
        };
        let existing = files.into_iter().filter(|file| file.exists());
        Ok(Self {
            files: existing.filter_map(|file| std::path::absolute(file).ok()).collect(),
            context: settings.text("kubernetes.context").map(str::to_owned),
            namespace: settings.parse("kubernetes.namespace", object_name)?,
            server: None,
        })
    }

    /// Makes a client, which has not yet used the network. Also returns this cluster with its context
    /// and namespace named, so that it stays the same when the user changes context.
    pub async fn open(&self) -> Result<(Api, Self), ProviderError> {
        let (config, context) = match self.files.is_empty() {
            true => (in_pod()?, None),
            false => self.read_files().await?,
        };
        let namespace = self.namespace.as_ref().unwrap_or(&config.default_namespace);
        let namespace = object_name(namespace)
            .map_err(|rule| ProviderError::usage(format!("namespace {namespace:?}: {rule}")))?;
        let api = Api::new(config, namespace.clone()).map_err(|error| self.unusable(error))?;
        if let Some(server) = self.server.as_ref().filter(|server| **server != api.server) {
            return Err(
                self.unusable(format!("it leads to {}, and the job is at {server}", api.server))
            );
        }
        let (namespace, server) = (Some(namespace), Some(api.server.clone()));
        Ok((api, Self { files: self.files.clone(), context, namespace, server }))
    }

    /// Returns the same server and namespace, as reached by the files and the context of `other`.
    pub fn reached_by(&self, other: Self) -> Self {
        Self { files: other.files, context: other.context, ..self.clone() }
    }

    async fn read_files(&self) -> Result<(kube::Config, Option<String>), ProviderError> {
        let merged = (self.files.iter()).try_fold(Kubeconfig::default(), |merged, file| {
            merged.merge(Kubeconfig::read_from(file)?)
        });
        let merged = merged.map_err(|error| self.unusable(error))?;
        let context = self.context.clone().or(merged.current_context.clone());
        let options = KubeConfigOptions { context: context.clone(), ..Default::default() };
        let config = kube::Config::from_custom_kubeconfig(merged, &options).await;
        Ok((config.map_err(|error| self.unusable(error))?, context))
    }

    fn unusable(&self, cause: impl ToString) -> ProviderError {
        let files: Vec<_> = self.files.iter().map(|file| file.display().to_string()).collect();
        // The parser goes on to quote the file, which holds credentials.
        let cause = cause.to_string();
        ProviderError::usage(format!(
            "cannot use the kubeconfig {}: {}; check it and kubernetes.context",
            files.join(":"),
            cause.lines().next().unwrap_or_default()
        ))
    }
}

fn in_pod() -> Result<kube::Config, ProviderError> {
    kube::Config::incluster().map_err(|_| {
        ProviderError::usage(
            "there is no kubeconfig in ~/.kube/config or where KUBECONFIG says, and this is not a pod with a service account",
        )
    })
}
