//! What the link has for one shepherd. Posting never waits, so a shepherd that is slow or stopped
//! holds up nothing else, and a release goes ahead of whatever is queued.

use std::collections::VecDeque;

use mpictl_proto::v1::Order;
use prost::Message;
use tokio::sync::watch;

/// The bounds are far above the largest release of a collective.
const MAX_ORDERS: usize = 16_384;
const MAX_BYTES: usize = 512 << 20;

/// The queue was full and is now empty. Only a new link makes the coordinator repeat its orders.
#[derive(Debug, PartialEq, Eq)]
pub struct Overflow;

#[derive(Default)]
struct Queue {
    orders: VecDeque<Order>,
    bytes: usize,
}

#[derive(Clone, Default)]
pub struct Mailbox {
    queue: watch::Sender<Queue>,
    released: watch::Sender<bool>,
}

impl Mailbox {
    pub fn post(&self, order: Order) -> Result<(), Overflow> {
        let mut outcome = Ok(());
        self.queue.send_modify(|queue| {
            queue.bytes += order.encoded_len();
            queue.orders.push_back(order);
            if queue.orders.len() > MAX_ORDERS || queue.bytes > MAX_BYTES {
                *queue = Queue::default();
                outcome = Err(Overflow);
            }
        });
        outcome
    }

    /// Cancelling this loses no order.
    pub async fn next(&self) -> Order {
        loop {
            // The wait cannot fail, since we hold a sender.
            let _ = self.queue.subscribe().wait_for(|queue| !queue.orders.is_empty()).await;
            let mut next = None;
            self.queue.send_if_modified(|queue| {
                next = queue.orders.pop_front();
                queue.bytes -= next.as_ref().map_or(0, Order::encoded_len);
                false
            });
            if let Some(order) = next {
                return order;
            }
        }
    }

    pub fn release(&self) {
        self.released.send_replace(true);
    }

    pub fn is_released(&self) -> bool {
        *self.released.borrow()
    }

    pub async fn released(&self) {
        let _ = self.released.subscribe().wait_for(|released| *released).await;
    }
}

#[cfg(test)]
mod tests {
    use mpictl_proto::v1::{Deliver, order};

    use super::*;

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
