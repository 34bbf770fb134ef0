//! Keeps bulk data from delaying the urgent messages of a control link. `node.proto` has the rules.
//!
//! A link has two lanes, each a connection of its own. The *main* lane carries everything. The
//! *urgent* lane carries heartbeats, and a copy of each small message that must not wait. Each end
//! sends through an [`Outbox`], and drops the second arrival of a message with [`Arrivals`].

use std::collections::HashSet;
use std::pin::Pin;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, Weak};
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::future::ready;
use futures_util::stream::{self, BoxStream, PollNext, Stream, StreamExt, select_with_strategy};
use mpictl_proto::v1::{self as pb, from_node, news, order, to_node};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc};
use tokio_stream::wrappers::{ReceiverStream, UnboundedReceiverStream};

/// How many messages of [`Outbox::send`] may wait in each queue. Past this, the link is made anew.
const MAX_QUEUED: usize = 1 << 16;
/// How much [`Outbox::send_when_room`] may have queued. It holds the largest contribution to a
/// barrier, so that the news behind that is still read and can be copied.
const MAX_QUEUED_BYTES: usize = 320 << 20;
/// What a queued message costs besides its encoding.
const MESSAGE_OVERHEAD: usize = 1 << 10;
/// The size of a batch of copies, and of the largest message that is copied. It keeps the copies
/// from becoming bulk themselves.
const COPY_BATCH_BYTES: usize = 32 << 10;

/// The connection by which a message came.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Lane {
    Main,
    Urgent,
}

/// How a message travels.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Class {
    /// First in the queue of the urgent lane, or of the main lane while that is the only one.
    Ping,
    /// First in the queues of both lanes. It must be harmless to repeat.
    First,
    /// In order on the main lane, with a numbered copy on the urgent lane.
    Copied,
    /// In order on the main lane only.
    Bulk,
}

/// A message of the control link, in either direction.
pub trait LinkMessage: prost::Message + Clone + 'static {
    /// How long copies are gathered before they are sent. On a link that keeps up they are not
    /// needed, so they should not take CPU time from the start of a job.
    const COPY_DELAY: Duration;

    fn class(&self) -> Class;
    fn set_number(&mut self, number: u64);
    /// The share that the message is about.
    fn share(&self) -> Option<&pb::ShareId>;
    /// Whether it ends its share, which makes the share's queued bulk data useless.
    fn ends_share(&self) -> bool;
}

impl LinkMessage for pb::ToNode {
    /// This is shorter than the time that a `run` gives its own coordinator to send a Suspend.
    const COPY_DELAY: Duration = Duration::from_millis(25);

    fn class(&self) -> Class {
        use order::Kind::{Answer, Assign, Event, Fetch, ReleaseChunk, World};
        match (&self.message, order_in(self)) {
            (Some(to_node::Message::Welcome(_) | to_node::Message::Pong(_)), _) => Class::First,
            (_, Some(Assign(_) | ReleaseChunk(_) | World(_) | Answer(_) | Fetch(_) | Event(_))) => {
                Class::Bulk
            }
            _ => Class::Copied,
        }
    }

    fn set_number(&mut self, number: u64) {
        self.number = number;
    }

    fn share(&self) -> Option<&pb::ShareId> {
        let to_node::Message::Order(order) = self.message.as_ref()? else { return None };
        order.id.as_ref()
    }

    fn ends_share(&self) -> bool {
        matches!(order_in(self), Some(order::Kind::Release(_)))
    }
}

impl LinkMessage for pb::FromNode {
    const COPY_DELAY: Duration = Duration::from_millis(100);

    fn class(&self) -> Class {
        use from_node::Message::{Fault, FreePort, Leaving};
        use news::Kind::{Contribution, Event, Fetched, Request, Traced};
        match (&self.message, news_in(self)) {
            (Some(from_node::Message::Ping(_)), _) => Class::Ping,
            (_, Some(Contribution(_) | Request(_) | Fetched(_) | Traced(_) | Event(_))) => {
                Class::Bulk
            }
            (Some(Fault(_) | FreePort(_) | Leaving(_)), _) | (_, Some(_)) => Class::Copied,
            (_, None) => Class::First,
        }
    }

    fn set_number(&mut self, number: u64) {
        self.number = number;
    }

    fn share(&self) -> Option<&pb::ShareId> {
        let from_node::Message::News(news) = self.message.as_ref()? else { return None };
        news.id.as_ref()
    }

    fn ends_share(&self) -> bool {
        matches!(news_in(self), Some(news::Kind::Released(_)))
    }
}

fn order_in(message: &pb::ToNode) -> Option<&order::Kind> {
    let to_node::Message::Order(order) = message.message.as_ref()? else { return None };
    order.order.as_ref()?.kind.as_ref()
}

fn news_in(message: &pb::FromNode) -> Option<&news::Kind> {
    let from_node::Message::News(news) = message.message.as_ref()? else { return None };
    news.news.as_ref()?.kind.as_ref()
}

/// The peer has fallen so far behind that the link can take no more messages, or the link has ended.
#[derive(Debug, PartialEq, Eq)]
pub struct CannotSend;

/// The sending end of one link. Clones share it. When the last is dropped, queued bulk data is
/// discarded, and the lanes end after their other messages.
#[derive(Clone)]
pub struct Outbox<M>(Arc<Queues<M>>);

/// What to write to each of a link's connections.
pub struct Lanes<M> {
    pub main: Outbound<M>,
    /// It counts as open from its first poll. Drop it if the link is to have no urgent lane.
    pub urgent: Outbound<M>,
}

/// The messages to write to one lane. It has a name because the compiler cannot prove that a gRPC
/// call on a bare `BoxStream` is `Send`.
pub struct Outbound<M>(BoxStream<'static, M>);

impl<M> Stream for Outbound<M> {
    type Item = M;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<M>> {
        self.0.poll_next_unpin(context)
    }
}

/// A channel takes room for 32 entries at once, so messages are boxed.
struct Queues<M> {
    main_first: mpsc::Sender<Box<M>>,
    /// Each entry holds a permit of `slots` or of `bytes`, which bounds this queue.
    in_order: mpsc::UnboundedSender<(Entry<M>, OwnedSemaphorePermit)>,
    urgent_first: mpsc::Sender<Box<M>>,
    copies: mpsc::Sender<Box<M>>,
    slots: Arc<Semaphore>,
    bytes: Arc<Semaphore>,
    state: Mutex<State>,
}

/// One or more messages for the main lane.
type Entry<M> = BoxStream<'static, M>;

#[derive(Default)]
struct State {
    last_number: u64,
    urgent_is_open: bool,
    /// The shares whose ending message is still in the queue.
    ended: HashSet<pb::ShareId>,
}

impl<M> Queues<M> {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl<M: LinkMessage> Outbox<M> {
    /// Makes the queues of a new link.
    pub fn open() -> (Self, Lanes<M>) {
        let (main_first, main_ahead) = mpsc::channel(MAX_QUEUED);
        let (in_order, entries) = mpsc::unbounded_channel();
        let (urgent_first, urgent_ahead) = mpsc::channel(MAX_QUEUED);
        let (copies, copied) = mpsc::channel(MAX_QUEUED);
        let queues = Arc::new(Queues {
            main_first,
            in_order,
            urgent_first,
            copies,
            slots: Arc::new(Semaphore::new(MAX_QUEUED)),
            bytes: Arc::new(Semaphore::new(MAX_QUEUED_BYTES)),
            state: Mutex::default(),
        });

        let weak = Arc::downgrade(&queues);
        let ordered = UnboundedReceiverStream::new(entries)
            .flat_map(|(entry, _permit)| entry)
            .filter(move |message| ready(is_still_wanted(&weak, message)));
        let weak = Arc::downgrade(&queues);
        let urgent = stream::once(async move {
            if let Some(queues) = weak.upgrade() {
                queues.state().urgent_is_open = true;
            }
            ahead_of(urgent_ahead, in_batches(copied))
        });
        let (main, urgent) = (ahead_of(main_ahead, ordered).boxed(), urgent.flatten().boxed());
        (Self(queues), Lanes { main: Outbound(main), urgent: Outbound(urgent) })
    }

    /// Queues a message without waiting.
    pub fn send(&self, message: M) -> Result<(), CannotSend> {
        let class = message.class();
        if matches!(class, Class::Copied | Class::Bulk) {
            return self.queue_in_order(message, self.take_slot()?);
        }
        let is_open = self.0.state().urgent_is_open;
        if is_open
            && self.0.urgent_first.try_send(Box::new(message.clone())).is_ok()
            && class == Class::Ping
        {
            return Ok(());
        }
        self.0.main_first.try_send(Box::new(message)).map_err(|_| CannotSend)
    }

    /// Queues a message behind the earlier ones, and waits while too many bytes are queued.
    pub async fn send_when_room(&self, message: M) -> Result<(), CannotSend> {
        let cost = (message.encoded_len() + MESSAGE_OVERHEAD).min(MAX_QUEUED_BYTES) as u32;
        let room = Arc::clone(&self.0.bytes).acquire_many_owned(cost).await;
        self.queue_in_order(message, room.map_err(|_| CannotSend)?)
    }

    /// Queues bulk messages that are made only when the main lane has room for them.
    pub fn send_lazily(&self, messages: BoxStream<'static, M>) -> Result<(), CannotSend> {
        self.0.in_order.send((messages, self.take_slot()?)).map_err(|_| CannotSend)
    }

    fn take_slot(&self) -> Result<OwnedSemaphorePermit, CannotSend> {
        Arc::clone(&self.0.slots).try_acquire_owned().map_err(|_| CannotSend)
    }

    fn queue_in_order(&self, mut message: M, room: OwnedSemaphorePermit) -> Result<(), CannotSend> {
        // The lock is held to the end, so that both queues are in order of number.
        let mut state = self.0.state();
        if message.class() == Class::Copied {
            state.last_number += 1;
            message.set_number(state.last_number);
            state.ended.extend(message.share().filter(|_| message.ends_share()).cloned());
            // A message that gets no copy still arrives by the main lane.
            if let Ok(slot) = self.0.copies.try_reserve()
                && message.encoded_len() <= COPY_BATCH_BYTES
            {
                slot.send(Box::new(message.clone()));
            }
        }
        self.0.in_order.send((stream::iter([message]).boxed(), room)).map_err(|_| CannotSend)
    }
}

/// Decides whether a message that has reached the head of the main lane's queue is sent.
fn is_still_wanted<M: LinkMessage>(queues: &Weak<Queues<M>>, message: &M) -> bool {
    let is_bulk = message.class() == Class::Bulk;
    let Some(queues) = queues.upgrade() else { return !is_bulk };
    let Some(share) = message.share() else { return true };
    let ended = &mut queues.state().ended;
    if message.ends_share() {
        ended.remove(share);
    }
    !(is_bulk && ended.contains(share))
}

/// Yields whatever waits in `first` before each item of `rest`.
fn ahead_of<M>(
    first: mpsc::Receiver<Box<M>>,
    rest: impl Stream<Item = M>,
) -> impl Stream<Item = M> {
    select_with_strategy(ReceiverStream::new(first).map(|message| *message), rest, |(): &mut ()| {
        PollNext::Left
    })
}

/// Yields the copies in small batches, each after a delay.
fn in_batches<M: LinkMessage>(copies: mpsc::Receiver<Box<M>>) -> impl Stream<Item = M> {
    let batches = stream::unfold(copies, |mut copies| async move {
        let first = copies.recv().await?;
        tokio::time::sleep(M::COPY_DELAY).await;
        let (mut bytes, mut batch) = (first.encoded_len(), vec![first]);
        while bytes < COPY_BATCH_BYTES
            && let Ok(next) = copies.try_recv()
        {
            bytes += next.encoded_len();
            batch.push(next);
        }
        Some((stream::iter(batch).map(|message| *message), copies))
    });
    batches.flatten()
}

/// Lets each numbered message of one link be acted on once and in order, whichever lane is faster.
#[derive(Debug, Default)]
pub struct Arrivals {
    last_number: u64,
}

impl Arrivals {
    /// Says whether to act on a message. A copy that follows a gap is not acted on, since the
    /// missing message and then its own original will come by the main lane.
    pub fn admit(&mut self, number: u64, lane: Lane) -> bool {
        let is_next = match lane {
            Lane::Main => number > self.last_number,
            Lane::Urgent => number.checked_sub(1) == Some(self.last_number),
        };
        if is_next {
            self.last_number = number;
        }
        is_next || number == 0
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    fn to_node(message: to_node::Message) -> pb::ToNode {
        pb::ToNode { message: Some(message), number: 0 }
    }

    fn order(attempt: u32, kind: order::Kind) -> pb::ToNode {
        let (id, order) =
            (pb::ShareId { job: "j".into(), attempt }, pb::Order { kind: Some(kind) });
        to_node(to_node::Message::Order(pb::ShareOrder { id: Some(id), order: Some(order) }))
    }

    fn chunk(attempt: u32) -> pb::ToNode {
        order(attempt, order::Kind::ReleaseChunk(Default::default()))
    }

    fn numbered(number: u64, message: pb::ToNode) -> pb::ToNode {
        pb::ToNode { number, ..message }
    }

    #[tokio::test]
    async fn urgent_messages_pass_a_main_lane_that_nobody_reads() {
        let (outbox, mut lanes) = Outbox::open();
        assert!(lanes.urgent.next().now_or_never().is_none());
        let stop = order(1, order::Kind::Stop(Default::default()));
        let release = order(1, order::Kind::Release(pb::Release::default()));
        let pong = to_node(to_node::Message::Pong(Default::default()));
        for message in [chunk(1), chunk(2), stop.clone(), release.clone(), pong.clone()] {
            outbox.send(message).unwrap();
        }
        let (stop, release) = (numbered(1, stop), numbered(2, release));
        let urgent: Vec<_> = lanes.urgent.take(3).collect().await;
        assert_eq!(urgent, [pong.clone(), stop.clone(), release.clone()]);
        // The chunk of the share that has ended is left out.
        let main: Vec<_> = lanes.main.take(4).collect().await;
        assert_eq!(main, [pong, chunk(2), stop, release]);
    }

    #[tokio::test]
    async fn a_full_queue_refuses_and_a_closed_link_sends_no_more_bulk() {
        let (outbox, lanes) = Outbox::open();
        assert!((0..MAX_QUEUED).all(|_| outbox.send(chunk(1)).is_ok()));
        assert_eq!(outbox.send(chunk(1)), Err(CannotSend));
        drop(outbox);
        assert_eq!(lanes.main.count().await, 0);
    }

    #[test]
    fn each_number_is_admitted_once_and_in_order() {
        use Lane::{Main, Urgent};
        let mut arrivals = Arrivals::default();
        let came = [(1, Urgent), (3, Urgent), (0, Main), (1, Main), (2, Main), (3, Main)];
        let came = came.into_iter().chain([(4, Urgent), (4, Main), (5, Main), (5, Urgent)]);
        let admitted: Vec<_> =
            came.filter(|(number, lane)| arrivals.admit(*number, *lane)).collect();
        assert_eq!(
            admitted,
            [(1, Urgent), (0, Main), (2, Main), (3, Main), (4, Urgent), (5, Main)]
        );
    }
}
