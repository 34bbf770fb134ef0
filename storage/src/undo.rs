//! Takes back all the results of an attempt, in any storage, and puts right what a crash has left.
//!
//! An undo has three passes: cancel every draft, withdraw every commit, and discard. After the first,
//! a process that is still committing can add nothing. Until the last, a draft or an undone result
//! shows that the commit is not whole. So an undo may be interrupted, and repeated by any process.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::time::Duration;

use mpictl_common::ids::AttemptId;

use crate::claim::Holder;
use crate::draft::Hidden;
use crate::{Claim, Draft, Error, ErrorKind, Storage, Storages, Uri};

/// How long a commit with no [`Claim`] must stand still before it counts as abandoned. If it was only
/// slow, its job fails and keeps its results on its nodes.
const QUIET_TIME: Duration = Duration::from_secs(5);

/// Says which result could not be undone, and why.
#[derive(Debug, thiserror::Error)]
#[error("{0}: {1}")]
pub struct UndoError(String, Error);

impl UndoError {
    fn at(uri: &Uri, cause: Error) -> Self {
        Self(uri.to_string(), cause)
    }

    /// Tells whether the result was left in place because someone else has changed it.
    fn is_change(&self) -> bool {
        self.1.kind() == ErrorKind::AlreadyExists
    }
}

/// The hidden names that one attempt has beside destinations.
#[derive(Default, PartialEq)]
struct Leftovers(HashMap<Draft, HashSet<Hidden>>);

impl Leftovers {
    fn drafts(&self) -> Vec<Draft> {
        self.0.keys().cloned().collect()
    }

    fn with(&self, kind: Hidden) -> impl Iterator<Item = &Draft> {
        self.0.iter().filter(move |(_, kinds)| kinds.contains(&kind)).map(|(draft, _)| draft)
    }

    fn has(&self, kind: Hidden) -> bool {
        self.with(kind).next().is_some()
    }
}

impl Storages {
    /// Takes these results from their destinations, and leaves them at [`Draft::withdrawn_to`].
    pub fn withdraw_all(&self, drafts: &[Draft]) -> Result<(), UndoError> {
        let cancelled = self.for_each(drafts, |storage, draft| storage.cancel(draft).map(drop));
        if cancelled.as_ref().is_err_and(|error| error.1.kind() == ErrorKind::Temporary) {
            return cancelled;
        }
        cancelled.and(self.for_each(drafts, |storage, draft| storage.withdraw(draft)))
    }

    /// Removes the hidden names of these results. Those that are at their destinations are then final.
    pub fn discard_all(&self, drafts: &[Draft]) -> Result<(), UndoError> {
        self.for_each(drafts, |storage, draft| storage.discard(draft))
    }

    /// Removes these results, committed or not. One that someone else has changed stays, and is the
    /// error. After any other error, the hidden names stay for a later try.
    pub fn undo(&self, drafts: &[Draft]) -> Result<(), UndoError> {
        match self.withdraw_all(drafts) {
            Err(error) if !error.is_change() => Err(error),
            withdrawn => self.discard_all(drafts).and(withdrawn),
        }
    }

    /// Lists the results that the `wanted` attempts have begun beside these destinations.
    pub fn unfinished(
        &self,
        destinations: &[Uri],
        wanted: impl Fn(AttemptId) -> bool,
    ) -> Result<Vec<Draft>, UndoError> {
        let found = self.leftovers(destinations)?.into_iter().filter(|(id, _)| wanted(*id));
        Ok(found.flat_map(|(_, leftovers)| leftovers.0.into_keys()).collect())
    }

    /// Puts right what dead attempts of any job have left at these destinations. A commit that is not
    /// whole is undone, and a whole one stays. The work of a live attempt is not touched.
    pub fn recover(&self, destinations: &[Uri]) -> Result<(), UndoError> {
        let ours: HashSet<&Uri> = destinations.iter().collect();
        let mut unclaimed = Vec::new();
        for (id, leftovers) in self.leftovers(destinations)? {
            if !leftovers.0.keys().any(|draft| ours.contains(&draft.destination)) {
                continue;
            }
            let holder = |draft: &Draft| {
                draft.beside(Hidden::Lock).local_path().map_or(Holder::Unknown, Claim::holder)
            };
            let holders: Vec<_> = leftovers.with(Hidden::Lock).map(holder).collect();
            if holders.iter().any(|holder| matches!(holder, Holder::Alive)) {
                continue;
            }
            let mut is_dead = false;
            for holder in holders {
                if let Holder::Dead(claim) = holder {
                    claim.release();
                    is_dead = true;
                }
            }
            if is_dead || leftovers.has(Hidden::Undone) {
                self.undo_unless_whole(&leftovers)?;
            } else if leftovers.has(Hidden::Commit) && leftovers.has(Hidden::Content) {
                unclaimed.push((id, leftovers));
            } else if !leftovers.has(Hidden::Content) && self.are_removed(&leftovers) {
                self.discard_all(&leftovers.drafts())?;
            }
            // What remains may be an upload in progress, or a whole commit that its job can still undo.
        }
        if !unclaimed.is_empty() {
            std::thread::sleep(QUIET_TIME);
            let later = self.leftovers(destinations)?;
            for (_, leftovers) in unclaimed.iter().filter(|(id, it)| later.get(id) == Some(it)) {
                self.undo_unless_whole(leftovers)?;
            }
        }
        Ok(())
    }

    /// Undoes an attempt's results, unless every one of them is committed.
    fn undo_unless_whole(&self, leftovers: &Leftovers) -> Result<(), UndoError> {
        let mut is_whole = !leftovers.has(Hidden::Undone);
        // Only a cancel that succeeds proves that the commit can never become whole.
        for draft in leftovers.with(Hidden::Content) {
            let cancelled = self.of(&draft.destination).cancel(draft);
            is_whole &= !cancelled.map_err(|cause| UndoError::at(&draft.destination, cause))?;
        }
        let drafts = leftovers.drafts();
        if is_whole { self.discard_all(&drafts) } else { self.undo(&drafts) }
    }

    /// Tells whether nothing is at any of an attempt's destinations.
    fn are_removed(&self, leftovers: &Leftovers) -> bool {
        leftovers.0.keys().all(|Draft { destination, .. }| {
            self.of(destination).stat(destination).is_err_and(|it| it.kind() == ErrorKind::NotFound)
        })
    }

    /// Finds the hidden names in the directories of these destinations.
    fn leftovers(&self, destinations: &[Uri]) -> Result<HashMap<AttemptId, Leftovers>, UndoError> {
        let mut by_dir = HashMap::<Uri, Vec<&Uri>>::new();
        for destination in destinations {
            if let Some(dir) = destination.parent() {
                by_dir.entry(dir).or_default().push(destination);
            }
        }
        let mut all = HashMap::<AttemptId, Leftovers>::new();
        for (dir, destinations) in by_dir {
            let found = self.hidden_names(&dir)?;
            let Some((_, attempt, _)) = found.first().and_then(|name| Hidden::parse(name)) else {
                continue;
            };
            // A hidden name may hold only the end of its destination's name.
            let by_cut_name = |destination: &Uri| {
                let hidden = Draft { destination: destination.clone(), attempt }.hidden();
                let (name, ..) = Hidden::parse(hidden.path().file_name()?.to_str()?)?;
                Some((name.to_owned(), destination.clone()))
            };
            let known: HashMap<_, _> = destinations.into_iter().filter_map(by_cut_name).collect();
            for (name, attempt, kind) in found.iter().filter_map(|name| Hidden::parse(name)) {
                let destination = known.get(name).cloned();
                let destination = destination.unwrap_or_else(|| dir.join(name.as_ref()));
                let drafts = &mut all.entry(attempt).or_default().0;
                drafts.entry(Draft { destination, attempt }).or_default().insert(kind);
            }
        }
        Ok(all)
    }

    fn hidden_names(&self, dir: &Uri) -> Result<Vec<String>, UndoError> {
        let names = RefCell::new(Vec::new());
        // No entry is asked for, since describing one fails if it has been renamed meanwhile.
        let note = |name: &OsStr| {
            let hidden = name.to_str().filter(|name| Hidden::parse(name).is_some());
            names.borrow_mut().extend(hidden.map(str::to_owned));
            false
        };
        match self.of(dir).list(dir, usize::MAX, &note) {
            Err(error) if error.cause.kind() != ErrorKind::NotFound => {
                Err(UndoError::at(dir, error.cause))
            }
            _ => Ok(names.take()),
        }
    }

    /// Does `step` for every draft, and returns the worst error. It stops early only if a storage
    /// cannot be reached.
    fn for_each(
        &self,
        drafts: &[Draft],
        step: impl Fn(&dyn Storage, &Draft) -> Result<(), Error>,
    ) -> Result<(), UndoError> {
        let mut worst: Option<UndoError> = None;
        for draft in drafts {
            let Err(cause) = step(self.of(&draft.destination), draft) else { continue };
            let error = UndoError::at(&draft.destination, cause);
            if error.1.kind() == ErrorKind::Temporary {
                return Err(error);
            }
            worst = worst.filter(|it| !it.is_change()).or(Some(error));
        }
        worst.map_or(Ok(()), Err)
    }
}
