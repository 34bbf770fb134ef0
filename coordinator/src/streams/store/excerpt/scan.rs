//! Reads all of the selected output a part at a time, one stream after another as `mpictl logs` does.

use std::io;
use std::ops::Range;

use tonic::Status;

use super::{Backend, Excerpt, LogStore, Selection, Snapshot, Span, StreamKey};

/// The most excerpts in one part. Each costs the opening of a file.
const MAX_EXCERPTS: usize = 2048;

/// Where a scan goes on.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ScanPlace {
    pub stream: StreamKey,
    /// What is left of that stream. Its end is fixed, so that a rank which writes on cannot hold the scan.
    pub left: Range<u64>,
}

/// One part of the output.
pub struct Scan {
    pub excerpts: Vec<Excerpt>,
    /// `None` in the last part.
    pub next: Option<ScanPlace>,
    /// How many streams are selected, and how many bytes of them are stored.
    pub streams: usize,
    pub stored_bytes: u64,
}

impl LogStore {
    /// Reads up to `budget` bytes from a place, or from the start.
    pub async fn scan(
        &self,
        selection: Selection,
        from: Option<ScanPlace>,
        budget: u64,
    ) -> Result<Scan, Status> {
        let snapshot = self.snapshot(selection).await?;
        self.read_backend(move |backend| read(backend, &snapshot, from.as_ref(), budget)).await
    }
}

fn read(
    backend: &Backend,
    Snapshot { job, streams, .. }: &Snapshot,
    from: Option<&ScanPlace>,
    mut budget: u64,
) -> io::Result<Scan> {
    let stored_bytes = streams.iter().map(|(_, extent)| extent.stored()).sum();
    let mut scan = Scan { excerpts: Vec::new(), next: None, streams: streams.len(), stored_bytes };
    for (stream, extent) in
        streams.iter().filter(|(it, _)| from.is_none_or(|from| from.stream <= *it))
    {
        let resumed = from.filter(|from| from.stream == *stream);
        let mut left = resumed.map_or(0..extent.end, |from| from.left.clone());
        for mut span in Span::cover(extent, left.clone()) {
            if budget == 0 || scan.excerpts.len() == MAX_EXCERPTS {
                break;
            }
            span.range.end -= span.stored_bytes().saturating_sub(budget);
            (budget, left.start) = (budget - span.stored_bytes(), span.range.end);
            scan.excerpts.push(span.read(backend, *job, *stream)?);
        }
        if left.start < left.end.min(extent.end) {
            scan.next = Some(ScanPlace { stream: *stream, left });
            break;
        }
    }
    Ok(scan)
}
