//! Makes the leader's writes, each exactly once and in order.
//!
//! A write whose answer is lost may have happened, or may still happen. So each write gives the key `commit` a new
//! random value, and is conditional on the last one. A repeat or a latecomer then does nothing, and the value shows
//! which writes have happened.

use std::collections::VecDeque;
use std::time::Duration;

use prost::Message;
use tokio::sync::watch;
use tokio::time::sleep;
use tonic::{Code, Status};

use super::messages::{Condition, Operation, Range, Transaction};
use super::{Client, Leadership};

/// These are below etcd's default limits of 128 operations and 1.5 MiB. One operation is the key `commit`.
const MAX_OPERATIONS: usize = 127;
const MAX_BYTES: usize = 1 << 20;
/// The time for a write's first try. It doubles with each further try, up to the second.
const FIRST_LIMIT: Duration = Duration::from_secs(1);
const LONGEST_LIMIT: Duration = Duration::from_secs(16);
const RETRY_PAUSE: Duration = Duration::from_millis(50);

pub struct Writes {
    pub client: Client,
    leadership: Leadership,
    /// The value of `commit`, if there is one.
    last: Option<Vec<u8>>,
    /// The revision of the last write.
    pub revision: watch::Sender<i64>,
}

/// Says how many of the first operations fit in one write.
pub fn fitting(operations: &VecDeque<Operation>) -> usize {
    let mut bytes = 0;
    let fits = |operation: &&Operation| {
        bytes += operation.encoded_len();
        bytes <= MAX_BYTES
    };
    operations.iter().take(MAX_OPERATIONS).take_while(fits).count()
}

impl Writes {
    /// Reads where the last leader stopped. Its writes fail by now.
    pub async fn open(mut client: Client, leadership: Leadership) -> Result<Self, Status> {
        let last = client
            .first(Range::key(client.key("commit")), LONGEST_LIMIT)
            .await?
            .map(|entry| entry.value);
        Ok(Self { client, leadership, last, revision: watch::Sender::default() })
    }

    /// Carries out the operations in order, in as few writes as they fit in. After a refusal, those that were not
    /// carried out remain.
    pub async fn drain(&mut self, operations: &mut VecDeque<Operation>) -> Result<(), String> {
        while !operations.is_empty() {
            let count = fitting(operations);
            self.write(operations.range(..count).cloned().collect()).await?;
            operations.drain(..count);
        }
        Ok(())
    }

    /// Makes one write, and tries until etcd has taken or refused it. It never returns if the lead is lost.
    async fn write(&mut self, mut operations: Vec<Operation>) -> Result<(), String> {
        let key = self.client.key("commit");
        let name = getrandom::u64().map_err(|error| error.to_string())?.to_string().into_bytes();
        operations.push(Operation::put(key.clone(), name.clone(), 0));
        let is_next = match self.last.clone() {
            Some(last) => Condition::has_value(key.clone(), last),
            None => Condition::created_at(key.clone(), 0),
        };
        let conditions = vec![self.leadership.condition.clone(), is_next];
        let (transaction, mut limit) = (Transaction { conditions, operations }, FIRST_LIMIT);
        loop {
            let refusal = match self.client.transact(transaction.clone(), limit).await {
                Ok(outcome) if outcome.succeeded => {
                    self.revision.send_replace(outcome.header.unwrap_or_default().revision);
                    break;
                }
                Ok(_) => None,
                Err(status) if is_refusal(&status) => Some(status.message().to_owned()),
                Err(_) => {
                    limit = (limit * 2).min(LONGEST_LIMIT);
                    sleep(RETRY_PAUSE).await;
                    continue;
                }
            };
            // An earlier try may have happened. So may the write that takes etcd over its quota.
            match (self.client.first(Range::key(key.clone()), limit).await, refusal) {
                (Ok(Some(found)), _) if found.value == name => break,
                (Ok(_), Some(refusal)) => return Err(refusal),
                (Ok(_), None) => {
                    self.leadership
                        .lose("etcd has refused a write, since it no longer leads".into());
                    return std::future::pending().await;
                }
                (Err(_), _) => sleep(RETRY_PAUSE).await,
            }
        }
        self.last = Some(name);
        Ok(())
    }
}

/// Whether trying again would not help.
fn is_refusal(status: &Status) -> bool {
    match status.code() {
        Code::ResourceExhausted => !status.message().contains("too many requests"),
        code => matches!(code, Code::InvalidArgument | Code::PermissionDenied),
    }
}
