//! Saving counts beside the requests.

use std::fs::{self, File};
use std::io::{self, Write};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use quotagate_core::{Counters, Micros, SECOND, Saving};
use xxhash_rust::xxh3::xxh3_64;

use super::moment::Moment;
use super::{COUNTERS, HEADING, NODE};
use crate::Limiter;
use crate::clock::micros;

/// Only a snapshot has the counters of short windows.
const SNAPSHOT_EVERY: Micros = 30 * SECOND;
const RETRY_AFTER: Micros = 5 * SECOND;

/// Keeps a limiter's counts in a file. Its calls block the calling thread, but no request.
pub struct CountsFile {
    limiter: Limiter,
    path: PathBuf,
    /// Open while it holds every change so far.
    file: Option<File>,
    /// The revision of the node's state that it holds.
    node_revision: Option<u64>,
    next_snapshot: Micros,
}

impl CountsFile {
    /// How often to call [`Self::save`]. A crash loses this much of the long-term budgets.
    pub const INTERVAL: Duration = Duration::from_millis(250);

    pub(crate) fn new(limiter: Limiter, path: &Path) -> Self {
        Self { limiter, path: path.to_owned(), file: None, node_revision: None, next_snapshot: Micros::MIN }
    }

    /// Adds what has changed to the file, or replaces it with a snapshot when one is due. The first call
    /// writes a snapshot, so make it before the first request.
    pub fn save(&mut self) -> io::Result<()> {
        if self.limiter.now().steady >= self.next_snapshot {
            self.replace(Saving::All)
        } else {
            self.append_changes().map(drop)
        }
    }

    /// Saves everything. Call it when no request is left.
    pub fn close(mut self) -> io::Result<()> {
        self.replace(Saving::AllAtStop)
    }

    /// Returns the records, which a snapshot that is under way needs too.
    fn append_changes(&mut self) -> io::Result<Vec<u8>> {
        // The node's state names the resets that the counters have had, so it is read first and written last.
        let node = self.node_record(self.node_revision);
        let records = [self.counters_record(0..Counters::PARTS, Saving::Changes), node].concat();
        if let Some(mut file) = self.file.take_if(|_| !records.is_empty()) {
            if let Err(error) = file.write_all(&records).and_then(|()| file.sync_data()) {
                self.next_snapshot = Micros::MIN;
                return Err(error);
            }
            self.file = Some(file);
        }
        Ok(records)
    }

    /// Replaces the file in one step, so that a crash leaves the old one or the new.
    fn replace(&mut self, saving: Saving) -> io::Result<()> {
        let draft = self.path.with_extension("new");
        // The snapshot has whatever this fails to write.
        let _ = self.append_changes();
        let written = self.write_snapshot(&draft, saving);
        let replaced = written.and_then(|file| fs::rename(&draft, &self.path).map(|()| file));
        let wait = if replaced.is_ok() { SNAPSHOT_EVERY } else { RETRY_AFTER };
        self.next_snapshot = self.limiter.now().steady + wait;
        self.file = Some(replaced.inspect_err(|_| _ = fs::remove_file(&draft))?);
        // Until the folder is on disk, a power cut brings the old file back, without the later changes.
        self.path
            .parent()
            .and_then(|folder| File::open(folder).ok())
            .map_or(Ok(()), |folder| folder.sync_all())
    }

    fn write_snapshot(&mut self, draft: &Path, saving: Saving) -> io::Result<File> {
        let mut options = File::options();
        // It names users and addresses.
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
        let mut file = options.write(true).create(true).truncate(true).open(draft)?;
        file.write_all(&[HEADING, &self.node_record(None)].concat())?;
        let mut appended = self.limiter.now().steady;
        for part in 0..Counters::PARTS {
            file.write_all(&self.counters_record(part..part + 1, saving))?;
            // Millions of counters take seconds, in which the old file must stay current.
            if self.limiter.now().steady - appended > micros(Self::INTERVAL) && saving == Saving::All {
                file.write_all(&self.append_changes()?)?;
                file.sync_data()?;
                appended = self.limiter.now().steady;
            }
        }
        file.sync_all()?;
        Ok(file)
    }

    /// Empty if `saved` is the state's revision.
    fn node_record(&mut self, saved: Option<u64>) -> Vec<u8> {
        let Some((json, revision)) = self.limiter.stores().and_then(|stores| stores.node.to_save(saved))
        else {
            return Vec::new();
        };
        self.node_revision = Some(revision);
        record(&[&[NODE], &json])
    }

    fn counters_record(&self, parts: Range<usize>, saving: Saving) -> Vec<u8> {
        let now = self.limiter.now();
        let Some(counters) = self.limiter.counters().save(parts, saving, now) else { return Vec::new() };
        record(&[&[COUNTERS], &Moment::of(self.limiter.clock(), now).to_bytes(), &counters])
    }
}

fn record(pieces: &[&[u8]]) -> Vec<u8> {
    let length: usize = pieces.iter().map(|piece| piece.len()).sum();
    let mut record = Vec::with_capacity(length + 16);
    record.extend((length as u64).to_le_bytes());
    pieces.iter().for_each(|piece| record.extend_from_slice(piece));
    record.extend(xxh3_64(&record[8..]).to_le_bytes());
    record
}
