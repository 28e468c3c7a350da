//! All counters as bytes, to carry them over a restart.
//!
//! ```text
//! saved:   now i64 | budgets u32 | each budget | counters, to the end
//! budget:  id u32 | lowest figure u64 | identity (u32 length, text)
//! counter: budget id u32 | subject (u32 length, bytes) | charges u32 | each one's stamp i64 and amount u64
//! ```

use std::io::{self, BufRead, Read, Write};

use foldhash::HashMap;

use super::charges::Charges;
use super::counter::{Charge, Counter};
use super::{Algorithm, Counters};
use crate::time::{Micros, Now};

impl Counters {
    /// Writes every count but the slots of requests in flight. Only one part in 256 is locked at a time,
    /// and none while `out` is written to.
    pub fn save(&self, now: Now, out: &mut impl Write) -> io::Result<()> {
        let mut budgets = self.budgets();
        budgets.retain(|budget| budget.algorithm != Algorithm::Concurrent);
        let mut bytes = now.steady.to_le_bytes().to_vec();
        bytes.extend((budgets.len() as u32).to_le_bytes());
        for budget in &budgets {
            bytes.extend(budget.id.to_le_bytes().into_iter().chain(budget.lowest_limit().to_le_bytes()));
            write_sized(budget.identity().as_bytes(), &mut bytes);
        }
        let ids: foldhash::HashSet<u32> = budgets.iter().map(|budget| budget.id).collect();
        for shard in self.shards() {
            let locked = shard.lock();
            for position in locked.positions() {
                for (id, counter) in locked.counters(position).filter(|(id, _)| ids.contains(id)) {
                    bytes.extend(id.to_le_bytes());
                    write_sized(locked.subject(position), &mut bytes);
                    counter.charges().write(&mut bytes);
                }
            }
            drop(locked);
            out.write_all(&bytes)?;
            bytes.clear();
        }
        Ok(())
    }

    /// Takes up what was saved `elapsed` ago, for the budgets that are still the same. `None` means that
    /// the bytes are not what [`Self::save`] writes.
    pub fn restore(&self, mut bytes: impl BufRead, now: Now, elapsed: Micros) -> Option<()> {
        let (bytes, text) = (&mut bytes, &mut Vec::new());
        let shift = now.steady.checked_sub(elapsed)?.checked_sub(Micros::from_le_bytes(take(bytes)?))?;
        let current: HashMap<_, _> =
            self.budgets().into_iter().map(|budget| (budget.identity(), budget)).collect();
        let mut ids = HashMap::default();
        for _ in 0..u32::from_le_bytes(take(bytes)?) {
            let (id, lowest) = (u32::from_le_bytes(take(bytes)?), u64::from_le_bytes(take(bytes)?));
            if let Some(budget) = current.get(str::from_utf8(read_sized(bytes, text)?).ok()?) {
                budget.note_figure(lowest.max(1));
                ids.insert(id, budget.id);
            }
        }
        while !bytes.fill_buf().ok()?.is_empty() {
            let id = u32::from_le_bytes(take(bytes)?);
            let subject = read_sized(bytes, text).filter(|subject| subject.len() <= u16::MAX.into())?;
            let charges = Charges::read(bytes, shift)?;
            if let Some(&id) = ids.get(&id) {
                self.put(subject, id, &charges.counter(), now);
            }
        }
        Some(())
    }
}

impl Charges {
    /// Some thousands of years, so that sums of stored times cannot overflow.
    pub(super) const LATEST: Micros = 1 << 58;

    pub(super) fn write(&self, out: &mut Vec<u8>) {
        out.extend((self.iter().len() as u32).to_le_bytes());
        for Charge { stamp, amount } in self.iter() {
            out.extend([stamp.to_le_bytes(), amount.to_le_bytes()].as_flattened());
        }
    }

    /// Reads one from the start of `bytes`, with its stamps moved by `shift`.
    pub(super) fn read(bytes: &mut impl Read, shift: Micros) -> Option<Self> {
        let (count, mut total) = (u32::from_le_bytes(take(bytes)?), 0_u64);
        let charge = |_| {
            let stamp = Micros::from_le_bytes(take(bytes)?).checked_add(shift)?;
            let amount = u64::from_le_bytes(take(bytes)?);
            total = total.saturating_add(amount);
            ((-Self::LATEST..Self::LATEST).contains(&stamp) && total <= Counter::MAX_TOTAL)
                .then_some(Charge { stamp, amount })
        };
        (0..count).map(charge).collect()
    }
}

fn take<const N: usize>(bytes: &mut impl Read) -> Option<[u8; N]> {
    let mut taken = [0; N];
    bytes.read_exact(&mut taken).ok().map(|()| taken)
}

fn write_sized(value: &[u8], out: &mut Vec<u8>) {
    out.extend((value.len() as u32).to_le_bytes());
    out.extend(value);
}

fn read_sized<'a>(bytes: &mut impl Read, out: &'a mut Vec<u8>) -> Option<&'a [u8]> {
    let length = u32::from_le_bytes(take(bytes)?);
    out.clear();
    (bytes.take(length.into()).read_to_end(out).ok()? == length as usize).then_some(out)
}
