//! Carries the coordinator's orders from the control link to one share's task.

use std::collections::VecDeque;
use std::time::Duration;

use mpictl_common::units::MAX_DURATION;
use mpictl_proto::v1::{Order, order};
use prost::Message;
use tokio::sync::watch;
use tokio::time::{Instant, timeout_at};

/// The bounds of the queue. Both are far above what the largest release of a collective needs.
const MAX_ORDERS: usize = 16_384;
const MAX_BYTES: usize = 512 << 20;
/// The most tickets of `mpictl exec` that wait. A further one is dropped, and its call times out.
const MAX_TICKETS: usize = 256;

/// The queue was full and has been emptied. The caller must make a new link, because only that
/// makes the coordinator repeat its orders.
#[derive(Debug, PartialEq, Eq)]
pub struct Overflow;

#[derive(Default)]
struct Queue {
    orders: VecDeque<Order>,
    /// The results of barriers and the answers to requests. They wait for every other order.
    bulk: VecDeque<Order>,
    bytes: usize,
}

impl Queue {
    fn count(&self) -> usize {
        self.orders.len() + self.bulk.len()
    }
}

/// The orders that wait for one shepherd. Posting never waits, so a slow or stopped shepherd holds
/// up nothing else. A Release goes ahead of whatever is queued.
#[derive(Clone, Default)]
pub struct Mailbox {
    queue: watch::Sender<Queue>,
    /// The tickets of OpenExec orders, which are for the agent and not for the shepherd.
    tickets: watch::Sender<Vec<u64>>,
    released: watch::Sender<bool>,
    /// Whether the last Suspend stopped the job.
    suspended: watch::Sender<bool>,
    /// The earliest time at which a Stop's grace ends.
    kill_at: watch::Sender<Option<Instant>>,
}

impl Mailbox {
    /// Queues an order, and takes note of a Stop or a Suspend.
    pub fn post(&self, order: Order) -> Result<(), Overflow> {
        if let Some(order::Kind::OpenExec(open)) = &order.kind {
            self.tickets
                .send_modify(|all| all.extend((all.len() < MAX_TICKETS).then_some(open.ticket)));
            return Ok(());
        }
        if let Some(order::Kind::Stop(stop)) = &order.kind {
            let due = Instant::now() + Duration::from_millis(stop.grace_ms).min(MAX_DURATION);
            self.kill_at.send_modify(|at| *at = Some(at.map_or(due, |at| at.min(due))));
        }
        if let Some(order::Kind::Suspend(suspend)) = &order.kind {
            self.suspended.send_replace(suspend.suspended);
        }
        let mut outcome = Ok(());
        self.queue.send_modify(|queue| {
            queue.bytes += order.encoded_len();
            match order.kind {
                Some(order::Kind::ReleaseChunk(_) | order::Kind::Answer(_)) => {
                    queue.bulk.push_back(order)
                }
                _ => queue.orders.push_back(order),
            }
            if queue.count() > MAX_ORDERS || queue.bytes > MAX_BYTES {
                *queue = Queue::default();
                outcome = Err(Overflow);
            }
        });
        outcome
    }

    /// Waits for the next order. Cancelling this loses no order.
    pub async fn next(&self) -> Order {
        loop {
            // The wait cannot fail, since we hold a sender.
            let _ = self.queue.subscribe().wait_for(|queue| queue.count() > 0).await;
            let mut next = None;
            self.queue.send_if_modified(|queue| {
                next = queue.orders.pop_front().or_else(|| queue.bulk.pop_front());
                queue.bytes -= next.as_ref().map_or(0, Order::encoded_len);
                false
            });
            if let Some(order) = next {
                return order;
            }
        }
    }

    /// Waits for OpenExec orders, and takes their tickets.
    pub async fn take_tickets(&self) -> Vec<u64> {
        let _ = self.tickets.subscribe().wait_for(|tickets| !tickets.is_empty()).await;
        self.tickets.send_replace(Vec::new())
    }

    /// Waits until a Stop has been posted and its grace has passed.
    pub async fn grace_over(&self) {
        let mut kill_at = self.kill_at.subscribe();
        loop {
            let due = *kill_at.borrow_and_update();
            match due {
                None => drop(kill_at.changed().await),
                Some(due) if timeout_at(due, kill_at.changed()).await.is_err() => return,
                Some(_) => {}
            }
        }
    }

    pub fn is_stopped(&self) -> bool {
        self.kill_at.borrow().is_some()
    }

    pub fn is_suspended(&self) -> bool {
        *self.suspended.borrow()
    }

    /// Waits until the job is suspended, or until it is not.
    pub async fn wait_for_suspended(&self, suspended: bool) {
        let _ = self.suspended.subscribe().wait_for(|now| *now == suspended).await;
    }

    /// Marks the share as released.
    pub fn release(&self) {
        self.released.send_replace(true);
    }

    pub fn is_released(&self) -> bool {
        *self.released.borrow()
    }

    /// Waits until the share is released.
    pub async fn released(&self) {
        let _ = self.released.subscribe().wait_for(|released| *released).await;
    }
}

#[cfg(test)]
mod tests {
    use mpictl_proto::v1::Deliver;

    use super::*;

    #[tokio::test]
    async fn a_stop_goes_ahead_of_the_result_of_a_barrier() {
        let chunk = Order { kind: Some(order::Kind::ReleaseChunk(Default::default())) };
        let stop = Order { kind: Some(order::Kind::Stop(Default::default())) };
        let mailbox = Mailbox::default();
        assert_eq!([&chunk, &stop].map(|order| mailbox.post(order.clone())), [Ok(()), Ok(())]);
        assert_eq!([mailbox.next().await, mailbox.next().await], [stop, chunk]);
    }

    #[tokio::test]
    async fn an_overflow_makes_room_for_the_repeated_orders() {
        let deliver = |signal| Order { kind: Some(order::Kind::Deliver(Deliver { signal })) };
        let mailbox = Mailbox::default();
        assert!((0..MAX_ORDERS).all(|_| mailbox.post(deliver(1)).is_ok()));
        assert_eq!(mailbox.post(deliver(1)), Err(Overflow));
        assert_eq!([2, 3].map(|signal| mailbox.post(deliver(signal))), [Ok(()), Ok(())]);
        assert_eq!([mailbox.next().await, mailbox.next().await], [deliver(2), deliver(3)]);
    }
}
