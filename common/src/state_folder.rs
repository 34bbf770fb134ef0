//! A folder in a provider's storage, where the coordinator of one job leaves its state for a successor.

use async_trait::async_trait;

/// A flat folder of files that never change. An error is the cause, for the log.
#[async_trait]
pub trait StateFolder: Send + Sync {
    /// Lists the names of the files, in any order.
    async fn list(&self) -> Result<Vec<String>, String>;

    async fn read(&self, name: &str) -> Result<Vec<u8>, String>;

    /// Makes a file, which appears whole or not at all. Returns false if the name is taken.
    async fn create(&self, name: &str, content: &[u8]) -> Result<bool, String>;

    async fn remove(&self, name: &str) -> Result<(), String>;

    /// Puts the folder with all of its files out of any successor's reach, in one step.
    async fn remove_all(&self) -> Result<(), String>;
}
