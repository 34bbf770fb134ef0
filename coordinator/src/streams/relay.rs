//! Connects the uploads of one live job to its attached client. No call blocks, and only output
//! ever waits for room, so acknowledgements always get through.
//!
//! The relay keeps no copy of anything. When something may have been lost, it ends the upload
//! concerned, and the shepherd and the client send it again.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use mpictl_common::ids::NodeName;
use mpictl_proto::v1 as pb;
use tokio::sync::{Notify, OwnedSemaphorePermit, Semaphore, mpsc, oneshot, watch};
use tonic::Status;

use super::archive::Backlog;

/// How many batches may be on their way to the client. Past this, uploads wait.
const OUTPUT_QUEUE: usize = 4;

/// How much input may be on its way to a share: the client's window, with room for repeats. Past
/// this, the upload is ended, and the next one asks for the input again.
const INPUT_QUEUE_BYTES: usize = 4 << 20;

/// What a queued message counts for beyond its data. This bounds the number of small messages.
const INPUT_OVERHEAD_BYTES: usize = 256;

pub fn no_such_share() -> Status {
    Status::not_found("this node holds no share of that attempt, or the attempt is over")
}

fn send_again() -> Status {
    Status::unavailable("the job's client has changed; open the upload again")
}

fn former_client() -> Status {
    Status::not_found("the job has been detached from this client")
}

pub struct Relay {
    state: Mutex<State>,
    client_changed: Notify,
    /// If there is one, output that no client takes is acknowledged only once it is archived.
    backlog: Option<Backlog>,
}

struct State {
    client_state: ClientState,
    /// The number of the job's present or last client. One with a lower number is turned away.
    client_number: u32,
    attempt: Option<Attempt>,
    /// The last number given to a connection. It tells each connection from those that it replaced.
    serial: u64,
}

enum ClientState {
    /// The job has no client, so output is acknowledged as soon as it is stored.
    Detached,
    /// The job had a client, which was silent for too long. Output is treated as if it were detached.
    GivenUp,
    /// The job has a client that is not connected now, so output waits.
    Awaited,
    Present(AttachedClient),
}

/// The relay's ends of the channels to the client's call.
struct AttachedClient {
    serial: u64,
    output: mpsc::Sender<pb::Output>,
    /// The latest request for input, if the client has not taken it yet.
    wanted: Option<pb::InputWanted>,
    wanted_changed: Arc<Notify>,
    end: oneshot::Sender<Status>,
}

struct Attempt {
    number: u32,
    shares: HashMap<NodeName, u32>,
    uploads: HashMap<u32, Upload>,
    reader: Option<InputReader>,
}

/// The upload that last asked for input.
struct InputReader {
    upload: UploadId,
    wanted: pb::InputWanted,
    /// The offset of the first byte not yet passed on. Input that starts beyond it would leave a
    /// gap.
    next: u64,
}

/// The relay's ends of the channels to one share's call.
struct Upload {
    node: NodeName,
    serial: u64,
    /// The sequence number of the last batch that was given to a client.
    sent: u64,
    /// That of the last batch that was left to the archive.
    stored: u64,
    delivered: watch::Sender<u64>,
    input: mpsc::UnboundedSender<(pb::Input, OwnedSemaphorePermit)>,
    input_room: Arc<Semaphore>,
    end: oneshot::Sender<Status>,
}

/// Names one upload of a share, as distinct from earlier and later ones.
#[derive(Clone, Copy)]
pub struct UploadId {
    pub share: u32,
    serial: u64,
}

/// An upload's ends of its channels from the relay.
pub struct UploadChannels {
    pub id: UploadId,
    pub delivered: watch::Receiver<u64>,
    pub input: mpsc::UnboundedReceiver<(pb::Input, OwnedSemaphorePermit)>,
    pub end: oneshot::Receiver<Status>,
}

/// The client's ends of its channels from the relay. When the job is over, `end` and `output` are
/// closed with no error.
pub struct ClientChannels {
    pub serial: u64,
    pub output: mpsc::Receiver<pb::Output>,
    pub wanted_changed: Arc<Notify>,
    pub end: oneshot::Receiver<Status>,
}

impl Relay {
    pub fn new(attached: bool, backlog: Option<Backlog>) -> Self {
        let client_state = if attached { ClientState::Awaited } else { ClientState::Detached };
        Self {
            state: Mutex::new(State { client_state, client_number: 0, attempt: None, serial: 0 }),
            client_changed: Notify::new(),
            backlog,
        }
    }

    /// Sets the current attempt and its nodes. If the attempt is the same, its uploads stay open.
    pub fn place(&self, number: u32, nodes: Vec<NodeName>) {
        let shares = nodes.into_iter().zip(0..).collect();
        match &mut self.state().attempt {
            Some(attempt) if attempt.number == number => attempt.shares = shares,
            slot => *slot = Some(Attempt { number, shares, uploads: HashMap::new(), reader: None }),
        }
    }

    pub fn end_attempt(&self, number: u32) {
        self.state().attempt.take_if(|attempt| attempt.number == number);
    }

    pub fn detach(&self) {
        self.set_client_state(&mut self.state(), ClientState::GivenUp);
    }

    /// Turns away the clients so far. With `is_attached`, output waits for the one with this number.
    pub fn change_client(&self, number: u32, is_attached: bool) {
        let mut state = self.state();
        state.client_number = number;
        let next = if is_attached { ClientState::Awaited } else { ClientState::Detached };
        self.replace_client(&mut state, next, former_client());
        // The former client's input may be on its way. A new upload says how much of it has arrived.
        if let Some(attempt) = &mut state.attempt
            && let Some(reader) = attempt.reader.take()
        {
            attempt.end_upload(reader.upload.share, send_again());
        }
    }

    /// Ends every upload and the client's call, because the job is over.
    pub fn close(&self) {
        let mut state = self.state();
        state.attempt = None;
        state.client_state = ClientState::Awaited;
    }

    /// Opens an upload for the node's share, and ends the share's last one.
    pub fn open_upload(&self, node: &NodeName, attempt: u32) -> Result<UploadChannels, Status> {
        let mut state = self.state();
        let serial = state.next_serial();
        let attempt = state.attempt(attempt).ok_or_else(no_such_share)?;
        let share = *attempt.shares.get(node).ok_or_else(no_such_share)?;
        let (delivered, delivered_port) = watch::channel(0);
        let (input, input_port) = mpsc::unbounded_channel();
        let (end, end_port) = oneshot::channel();
        let input_room = Arc::new(Semaphore::new(INPUT_QUEUE_BYTES));
        attempt.end_upload(share, Status::aborted("a newer upload has replaced this one"));
        attempt.uploads.insert(
            share,
            Upload {
                node: node.clone(),
                serial,
                sent: 0,
                stored: 0,
                delivered,
                input,
                input_room,
                end,
            },
        );
        let id = UploadId { share, serial };
        Ok(UploadChannels { id, delivered: delivered_port, input: input_port, end: end_port })
    }

    pub fn close_upload(&self, id: UploadId) {
        if let Some(attempt) = &mut self.state().attempt
            && attempt.upload(id).is_some()
        {
            attempt.uploads.remove(&id.share);
        }
    }

    /// Hands a batch to the client, waiting for one to connect and to have room. A detached job's
    /// batch is acknowledged at once, or left to the archive.
    pub async fn forward(&self, from: UploadId, batch: pb::Batch) -> Result<(), Status> {
        let pb::Batch { sequence, pieces } = batch;
        let (client, node, attempt) = loop {
            let changed = self.client_changed.notified();
            {
                let State { client_state, attempt, .. } = &mut *self.state();
                let attempt = attempt.as_mut().ok_or_else(no_such_share)?;
                let upload = attempt.upload(from).ok_or_else(send_again)?;
                match client_state {
                    ClientState::Detached | ClientState::GivenUp => {
                        match &self.backlog {
                            Some(backlog) => {
                                upload.stored = sequence;
                                backlog.add(&pieces);
                            }
                            None => upload.acknowledge(sequence),
                        }
                        return Ok(());
                    }
                    ClientState::Present(client) => {
                        upload.sent = upload.sent.max(sequence);
                        break (client.output.clone(), upload.node.to_string(), attempt.number);
                    }
                    ClientState::Awaited => {}
                }
            }
            changed.await;
        };
        let id = Some(pb::BatchId { attempt, share: from.share, sequence });
        client.send(pb::Output { id, pieces, node }).await.map_err(|_| send_again())
    }

    /// Returns a function that acknowledges the batches which have been left to the archive by now.
    pub fn acknowledgement(self: Arc<Self>) -> impl FnOnce() {
        let state = self.state();
        let uploads = state.attempt.iter().flat_map(|attempt| &attempt.uploads);
        let stored: Vec<_> = uploads
            .map(|(&share, it)| (UploadId { share, serial: it.serial }, it.stored))
            .collect();
        drop(state);
        move || {
            let Some(attempt) = &mut self.state().attempt else { return };
            for (id, sequence) in stored.into_iter().filter(|(_, sequence)| *sequence > 0) {
                if let Some(upload) = attempt.upload(id) {
                    upload.acknowledge(sequence);
                }
            }
        }
    }

    /// Makes this upload the reader of input, and passes its request to the client.
    pub fn want_input(&self, from: UploadId, mut wanted: pb::InputWanted) {
        let State { client_state, attempt, .. } = &mut *self.state();
        let Some(attempt) = attempt else { return };
        if attempt.upload(from).is_none() {
            return;
        }
        wanted.attempt = attempt.number;
        let last = attempt.reader.take().filter(|reader| reader.upload.serial == from.serial);
        wanted.again |= last.is_none();
        let next = last.map_or(0, |reader| reader.next).max(wanted.offset).max(wanted.received);
        attempt.reader = Some(InputReader { upload: from, wanted, next });
        if let ClientState::Present(client) = client_state {
            wanted.again |= client.wanted.is_some_and(|untaken| untaken.again);
            client.wanted = Some(wanted);
            client.wanted_changed.notify_one();
        }
    }

    /// Connects a client, and ends the last one's call.
    pub fn open_client(&self, number: u32) -> Result<ClientChannels, Status> {
        let mut state = self.state();
        if number < state.client_number {
            return Err(former_client());
        }
        if let Some(refusal) = state.client_state.refusal() {
            return Err(refusal);
        }
        let serial = state.next_serial();
        let (output, output_port) = mpsc::channel(OUTPUT_QUEUE);
        let (end, end_port) = oneshot::channel();
        let reader = state.attempt.as_ref().and_then(|attempt| attempt.reader.as_ref());
        let wanted = reader.map(|reader| pb::InputWanted { again: true, ..reader.wanted });
        let wanted_changed = Arc::new(Notify::new());
        wanted_changed.notify_one();
        let client = AttachedClient {
            serial,
            output,
            wanted,
            wanted_changed: Arc::clone(&wanted_changed),
            end,
        };
        self.set_client_state(&mut state, ClientState::Present(client));
        Ok(ClientChannels { serial, output: output_port, wanted_changed, end: end_port })
    }

    pub fn close_client(&self, serial: u64) {
        let mut state = self.state();
        if state.client(serial).is_some() {
            self.set_client_state(&mut state, ClientState::Awaited);
        }
    }

    /// Takes the request for input that this client has not seen yet.
    pub fn take_wanted(&self, client: u64) -> Option<pb::InputWanted> {
        self.state().client(client)?.wanted.take()
    }

    /// Passes on the client's acknowledgement of a batch.
    pub fn delivered(&self, batch: pb::BatchId) {
        if let Some(attempt) = self.state().attempt(batch.attempt)
            && let Some(upload) = attempt.uploads.get(&batch.share)
        {
            upload.acknowledge(batch.sequence);
        }
    }

    /// Passes input to the share that asked for it. Input that has nowhere to go is dropped, and
    /// the share's next upload asks for it again.
    pub fn input(&self, input: pb::Input) {
        let mut state = self.state();
        let Some(attempt) = state.attempt(input.attempt) else { return };
        let Some(reader) = attempt.reader.as_mut().filter(|reader| input.offset <= reader.next)
        else {
            return;
        };
        reader.next = reader.next.max(input.offset.saturating_add(input.data.len() as u64));
        let id = reader.upload;
        let Some(upload) = attempt.upload(id) else { return };
        let cost = u32::try_from(input.data.len() + INPUT_OVERHEAD_BYTES).unwrap_or(u32::MAX);
        match Arc::clone(&upload.input_room).try_acquire_many_owned(cost) {
            Ok(room) => drop(upload.input.send((input, room))),
            Err(_) => attempt.end_upload(id.share, Status::unavailable("too much input is queued")),
        }
    }

    /// Replaces the client's call, and tells the old one why.
    fn set_client_state(&self, state: &mut State, client_state: ClientState) {
        let replaced = || Status::aborted("a newer terminal has replaced this one");
        let status = client_state.refusal().unwrap_or_else(replaced);
        self.replace_client(state, client_state, status);
    }

    /// Ends the client's call with `status`. Uploads whose batches it has not acknowledged are ended, so
    /// that those batches are sent again.
    fn replace_client(&self, state: &mut State, client_state: ClientState, status: Status) {
        if let ClientState::Present(old) = std::mem::replace(&mut state.client_state, client_state)
        {
            let _ = old.end.send(status);
            let uploads = state.attempt.iter_mut().map(|attempt| &mut attempt.uploads);
            for (_, upload) in uploads.flat_map(|all| all.extract_if(|_, one| one.is_in_doubt())) {
                let _ = upload.end.send(send_again());
            }
        }
        self.client_changed.notify_waiters();
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl ClientState {
    /// Says why no client may connect, if none may.
    fn refusal(&self) -> Option<Status> {
        Some(Status::failed_precondition(match self {
            Self::Detached => "the job is detached; `mpictl logs --follow` shows its output",
            Self::GivenUp => {
                "the job was ended because this `mpictl run` was silent for too long; `mpictl logs` \
                 shows the rest"
            }
            Self::Awaited | Self::Present(_) => return None,
        }))
    }
}

impl State {
    fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    fn attempt(&mut self, number: u32) -> Option<&mut Attempt> {
        self.attempt.as_mut().filter(|attempt| attempt.number == number)
    }

    fn client(&mut self, serial: u64) -> Option<&mut AttachedClient> {
        match &mut self.client_state {
            ClientState::Present(client) if client.serial == serial => Some(client),
            _ => None,
        }
    }
}

impl Attempt {
    fn upload(&mut self, id: UploadId) -> Option<&mut Upload> {
        self.uploads.get_mut(&id.share).filter(|upload| upload.serial == id.serial)
    }

    fn end_upload(&mut self, share: u32, status: Status) {
        if let Some(upload) = self.uploads.remove(&share) {
            let _ = upload.end.send(status);
        }
    }
}

impl Upload {
    fn acknowledge(&self, sequence: u64) {
        self.delivered.send_modify(|delivered| *delivered = sequence.max(*delivered));
    }

    /// Says whether a client was given a batch that it has not acknowledged.
    fn is_in_doubt(&self) -> bool {
        self.sent > *self.delivered.borrow()
    }
}
