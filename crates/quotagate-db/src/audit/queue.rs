//! Records that wait to be written, in bounded memory.
//!
//! The first half of a class's room goes to whoever comes. In the second half, a caller may hold only half
//! as much as is still free. So a flood stops at two thirds of the room, and the rest is for the others.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};

use parking_lot::Mutex;

use super::Entry;
use super::fair_share::FairShares;
use super::lane::{CLASSES, Class, LANES, Lane};
use super::row::{self, Row};

/// A shard takes room from the shared bound in steps, so that threads rarely touch the same counter.
/// It is more than the longest record.
const ROOM_STEP: usize = 8 * 1024;

pub(super) struct Queue {
    shards: Box<[Shard]>,
    /// The room taken, by class.
    taken: [AtomicUsize; CLASSES],
    shares: [FairShares; CLASSES],
    room: usize,
    lost: AtomicU64,
}

#[repr(align(128))]
struct Shard(Mutex<Buffers>);

struct Buffers {
    lanes: [Vec<u8>; LANES],
    /// Room that is taken and not yet filled, by class.
    spare: [usize; CLASSES],
    gap: Option<Gap>,
}

/// Records that found no room.
#[derive(Clone, Copy)]
pub(super) struct Gap {
    pub(super) since_ms: i64,
    pub(super) records: u64,
}

impl Queue {
    pub(super) fn new(room: usize) -> Self {
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        let buffers =
            || Buffers { lanes: std::array::from_fn(|_| Vec::new()), spare: [0; CLASSES], gap: None };
        Self {
            shards: (0..threads.next_power_of_two()).map(|_| Shard(Mutex::new(buffers()))).collect(),
            taken: Default::default(),
            shares: std::array::from_fn(|_| FairShares::new()),
            room: room.max(ROOM_STEP),
            lost: AtomicU64::new(0),
        }
    }

    pub(super) fn push(&self, entry: &Entry<'_>) {
        static THREADS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static THREAD: usize = THREADS.fetch_add(1, Relaxed));

        let lane = Lane::of(entry);
        let class = lane.class() as usize;
        let mut shard = self.shards[THREAD.with(|thread| thread & (self.shards.len() - 1))].0.lock();
        let Buffers { lanes, spare, gap } = &mut *shard;
        let buffer = &mut lanes[lane.index()];
        let start = buffer.len();
        row::encode(entry, buffer);
        let size = buffer.len() - start;
        if size > spare[class] {
            let Some(room) = self.take_room(class, &buffer[start..]) else {
                buffer.truncate(start);
                gap.get_or_insert(Gap { since_ms: entry.time_ms, records: 0 }).records += 1;
                self.lost.fetch_add(1, Relaxed);
                return;
            };
            spare[class] += room;
        }
        spare[class] -= size;
    }

    /// Takes room for at least this record, and returns how much.
    #[cold]
    fn take_room(&self, class: usize, record: &[u8]) -> Option<usize> {
        let take = |bytes: usize, bound: usize| {
            let add = |taken: usize| Some(taken + bytes).filter(|&taken| taken <= bound);
            self.taken[class].fetch_update(Relaxed, Relaxed, add).ok().map(|_| bytes)
        };
        take(ROOM_STEP, self.room / 2).or_else(|| {
            let free = self.room - self.taken[class].load(Relaxed);
            let caller = Row::each(record).next()?.caller();
            self.shares[class]
                .try_add(caller, record.len(), free / 2)
                .then(|| take(record.len(), self.room))?
        })
    }

    /// Moves a lane's records to `out`. Their room stays taken until it is [released](Self::release).
    pub(super) fn drain(&self, lane: Lane, out: &mut Vec<u8>) {
        for shard in &self.shards {
            let buffer = &mut shard.0.lock().lanes[lane.index()];
            let size = buffer.len();
            out.append(buffer);
            // Steady traffic reuses the memory, and a burst's is given back.
            if buffer.capacity() > size * 4 {
                buffer.shrink_to(size * 2);
            }
        }
    }

    pub(super) fn release(&self, class: Class, bytes: usize) {
        if bytes > 0 {
            self.taken[class as usize].fetch_sub(bytes, Relaxed);
            self.shares[class as usize].clear();
        }
    }

    pub(super) fn take_gap(&self) -> Option<Gap> {
        let join =
            |a: Gap, b: Gap| Gap { since_ms: a.since_ms.min(b.since_ms), records: a.records + b.records };
        self.shards.iter().filter_map(|shard| shard.0.lock().gap.take()).reduce(join)
    }

    pub(super) fn lost(&self) -> u64 {
        self.lost.load(Relaxed)
    }

    pub(super) fn bytes(&self) -> usize {
        let spare: usize = self.shards.iter().flat_map(|shard| shard.0.lock().spare).sum();
        self.taken.iter().map(|taken| taken.load(Relaxed)).sum::<usize>().saturating_sub(spare)
    }
}
