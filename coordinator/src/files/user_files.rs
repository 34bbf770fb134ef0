//! Keeps account of one user's uploaded files: what they take, and which to drop to make room. It does
//! no I/O.

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use mpictl_common::files::Digest;

/// The least that a file counts towards its user's limit. This also bounds the number of files.
pub const SMALLEST_CHARGE: u64 = 4096;
/// How many of a user's coming jobs are remembered. Past this, the files of the oldest may be dropped
/// like any others.
const MAX_COMING_JOBS: usize = 32;

/// One user's files. `T` says where a file is.
pub struct UserFiles<T> {
    by_digest: HashMap<Digest, Kept<T>>,
    /// The files by the number of their last use, so that no clock decides their order.
    by_use: BTreeMap<u64, Digest>,
    uses: u64,
    /// How many stored files and uploads there are of each content and size. Each is charged once, so
    /// jobs that send the same file at once need room for only one.
    holders: HashMap<(Digest, u64), usize>,
    charged: u64,
    /// The content of each job that is being uploaded and is not yet submitted, oldest first.
    coming: VecDeque<HashSet<Digest>>,
}

struct Kept<T> {
    file: T,
    size: u64,
    used: u64,
}

impl<T> Default for UserFiles<T> {
    fn default() -> Self {
        let (by_digest, by_use, holders, coming) = Default::default();
        Self { by_digest, by_use, uses: 0, holders, charged: 0, coming }
    }
}

fn charge(size: u64) -> u64 {
    size.max(SMALLEST_CHARGE)
}

impl<T> UserFiles<T> {
    pub fn get(&self, digest: Digest) -> Option<&T> {
        self.by_digest.get(&digest).map(|kept| &kept.file)
    }

    /// Adds a file as the most recently used, in place of any with the same content.
    pub fn insert(&mut self, digest: Digest, size: u64, file: T) {
        self.remove(digest);
        self.hold(digest, size);
        self.uses += 1;
        self.by_use.insert(self.uses, digest);
        self.by_digest.insert(digest, Kept { file, size, used: self.uses });
    }

    pub fn remove(&mut self, digest: Digest) -> Option<T> {
        let Kept { file, size, used } = self.by_digest.remove(&digest)?;
        self.by_use.remove(&used);
        self.release(digest, size);
        Some(file)
    }

    /// Notes that a job with this content is about to be uploaded and submitted.
    pub fn expect_job(&mut self, content: HashSet<Digest>) {
        self.submitted(&content);
        if self.coming.len() == MAX_COMING_JOBS {
            self.coming.pop_front();
        }
        self.coming.push_back(content);
    }

    /// Marks this content as just used, and stops expecting a job that has it.
    pub fn submitted(&mut self, content: &HashSet<Digest>) {
        self.coming.retain(|coming| coming != content);
        for digest in content {
            if let Some(kept) = self.by_digest.get_mut(digest) {
                self.uses += 1;
                self.by_use.remove(&std::mem::replace(&mut kept.used, self.uses));
                self.by_use.insert(self.uses, *digest);
            }
        }
    }

    /// Reserves room for an upload, and returns the files that were dropped for it. If it cannot fit,
    /// nothing changes and the result is `None`.
    ///
    /// The files that live jobs need stay, and so do those of the job that the upload is for. Those of
    /// other coming jobs go last, since such a job may have been interrupted. With no `needed`,
    /// nothing is dropped.
    pub fn reserve(
        &mut self,
        (digest, size): (Digest, u64),
        limit: u64,
        needed: Option<&HashSet<Digest>>,
    ) -> Option<Vec<T>> {
        let extra = if self.holders.contains_key(&(digest, size)) { 0 } else { charge(size) };
        let mut excess = self.charged.saturating_add(extra).saturating_sub(limit);
        let mut victims = Vec::new();
        if extra > 0 && excess > 0 {
            let (needed, own) = (needed?, self.coming.iter().rfind(|job| job.contains(&digest)));
            let spare = self.by_use.values().filter(|it| {
                let is_being_sent = self.holders[&(**it, self.by_digest[*it].size)] > 1;
                !is_being_sent && !needed.contains(*it) && own.is_none_or(|own| !own.contains(*it))
            });
            let is_coming = |it: &&Digest| self.coming.iter().any(|job| job.contains(*it));
            let mut spare =
                spare.clone().filter(|it| !is_coming(it)).chain(spare.filter(is_coming));
            while excess > 0 {
                let victim = *spare.next()?;
                excess = excess.saturating_sub(charge(self.by_digest[&victim].size));
                victims.push(victim);
            }
        }
        self.hold(digest, size);
        Some(victims.into_iter().filter_map(|victim| self.remove(victim)).collect())
    }

    /// Gives back what [`Self::reserve`] took.
    pub fn release(&mut self, digest: Digest, size: u64) {
        let Some(count) = self.holders.get_mut(&(digest, size)) else { return };
        *count -= 1;
        if *count == 0 {
            self.holders.remove(&(digest, size));
            self.charged = self.charged.saturating_sub(charge(size));
        }
    }

    fn hold(&mut self, digest: Digest, size: u64) {
        let count = self.holders.entry((digest, size)).or_default();
        *count += 1;
        if *count == 1 {
            self.charged = self.charged.saturating_add(charge(size));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn digest(name: char) -> Digest {
        Digest::from_bytes(&[name as u8; 32]).unwrap()
    }

    fn set(names: &str) -> HashSet<Digest> {
        names.chars().map(digest).collect()
    }

    /// Makes a full cache of the files `a` to `d`, of which `a` is the oldest.
    fn full() -> UserFiles<char> {
        let mut files = UserFiles::default();
        "abcd".chars().for_each(|name| files.insert(digest(name), 1, name));
        files
    }

    /// Reserves room for a file of this many units. Returns the names of the files that were dropped.
    fn reserve(
        files: &mut UserFiles<char>,
        name: char,
        units: u64,
        needed: &str,
    ) -> Option<String> {
        let upload = (digest(name), units * SMALLEST_CHARGE);
        files.reserve(upload, 4 * SMALLEST_CHARGE, Some(&set(needed))).map(String::from_iter)
    }

    #[test]
    fn uploads_at_once_each_get_room_and_equal_ones_share_it() {
        let mut files = full();
        let dropped = ['x', 'y', 'x'].map(|name| reserve(&mut files, name, 1, "a").unwrap());
        assert_eq!(dropped, ["b", "c", ""]);
        assert_eq!(reserve(&mut files, 'z', 2, "a"), None);
        files.release(digest('y'), SMALLEST_CHARGE);
        assert_eq!(reserve(&mut files, 'z', 2, "a").unwrap(), "d");
    }

    #[test]
    fn the_files_of_a_coming_job_go_last_and_never_for_its_own() {
        let mut files = full();
        files.expect_job(set("ax"));
        "bcd".chars().for_each(|name| files.submitted(&set(&name.to_string())));
        assert_eq!(reserve(&mut files, 'y', 1, "").unwrap(), "b");
        assert_eq!(reserve(&mut files, 'x', 3, ""), None);
        assert_eq!(reserve(&mut files, 'z', 3, "").unwrap(), "cda");
    }
}
