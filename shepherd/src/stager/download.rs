//! Fills input files with content from the coordinator, and verifies it.

use mpictl_common::files::{CHUNK_BYTES, Hasher, in_groups};
use mpictl_proto::v1::{self as pb, file_request};

use super::input_file::InputFile;
use super::{StepError, StepRunner};

/// How often a file is downloaded before a wrong checksum fails the job.
const MAX_DOWNLOADS: usize = 3;

impl StepRunner<'_> {
    /// Fills files from the coordinator. If one arrives wrong, the coordinator checks its copy, and
    /// the file is downloaded again.
    pub(super) fn download(&self, files: &[&InputFile]) -> Result<(), StepError> {
        let mut left = self.download_groups(files)?;
        for _ in 0..MAX_DOWNLOADS {
            left = self.download_once(&left)?;
            let checks = left.iter().map(|it| Ok((*it, file_request::Kind::Check(it.request))));
            self.exchange.run(checks, |file, checked| {
                checked.map(drop).map_err(|cause| StepError::at(file.uri(), cause))
            })?;
        }
        let cause = format!(
            "the coordinator's copy of it arrived damaged {MAX_DOWNLOADS} times; check the disks and \
             the memory of the coordinator and this node"
        );
        left.first().map_or(Ok(()), |file| Err(StepError::at(file.uri(), cause)))
    }

    /// Fills small files, many with each request. Returns the files that must be asked for alone: the large ones,
    /// and those that did not arrive right.
    fn download_groups<'a>(
        &self,
        files: &[&'a InputFile<'a>],
    ) -> Result<Vec<&'a InputFile<'a>>, StepError> {
        let (groups, alone): (Vec<_>, Vec<_>) =
            in_groups(files, |file| file.entry.size).partition(|group| group.len() > 1);
        let requests = groups.into_iter().map(|group| {
            let entries = group.iter().map(|file| file.request).collect();
            Ok((group, file_request::Kind::ReadGroup(pb::ReadGroup { entries })))
        });
        let mut left = alone.concat();
        self.exchange.run(requests, |group, data| {
            let mut rest = data.as_deref().unwrap_or_default();
            for file in group {
                let own = rest.split_off(..file.entry.size as usize).unwrap_or_default();
                let mut hasher = Hasher::default();
                hasher.update(own);
                if Some(hasher.finish()) == file.digest() {
                    file.write(0, own).map_err(|cause| StepError::at(file.uri(), cause))?;
                    self.progress.add(file.entry.size);
                } else {
                    left.push(*file);
                }
            }
            Ok(())
        })?;
        Ok(left)
    }

    /// Fills files from the coordinator, a chunk at a time. Returns those whose digests are wrong.
    fn download_once<'a>(
        &self,
        files: &[&'a InputFile<'a>],
    ) -> Result<Vec<&'a InputFile<'a>>, StepError> {
        let requests = files.iter().flat_map(|file| {
            let request =
                |offset| file_request::Kind::Read(pb::ReadChunk { offset, ..file.request });
            (0..file.entry.size).step_by(CHUNK_BYTES).map(move |at| Ok(((*file, at), request(at))))
        });
        let (mut hasher, mut wrong) = (Hasher::default(), Vec::new());
        self.exchange.run(requests, |(file, offset), data| {
            let failed = |cause| StepError::at(file.uri(), cause);
            let data = data.map_err(failed)?;
            file.write(offset, &data).map_err(failed)?;
            hasher.update(&data);
            self.progress.add(data.len() as u64);
            let last = offset + CHUNK_BYTES as u64 >= file.entry.size;
            if last && Some(std::mem::take(&mut hasher).finish()) != file.digest() {
                wrong.push(file);
            }
            Ok(())
        })?;
        Ok(wrong)
    }
}
