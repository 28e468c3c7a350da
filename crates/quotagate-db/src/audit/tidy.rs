//! Upkeep: removing what retention no longer allows, and merging the small blocks of quiet times.
//!
//! It works in short transactions under the writers' lock, so any number of nodes may do it at once.

use jiff::Timestamp;

use super::AuditSettings;
use super::block::{self, Block, FULL_BYTES};
use super::lane::{ANONYMOUS_PART, Class, Lane};
use super::store::{self, Numbered, SERIAL, stored_bytes};
use crate::session::{Session, values};
use crate::{Database, Result};

const DAY_MS: i64 = 24 * 60 * 60 * 1000;
/// A block that can still grow is rewritten once it has this many neighbours.
const WORTH_MERGING: usize = 16;

pub(super) async fn run(database: &Database, settings: &AuditSettings, now: Timestamp) -> Result<()> {
    let max_age_ms = i64::try_from(settings.max_age.as_millis()).unwrap_or(i64::MAX);
    let max_bytes = i64::try_from(settings.max_bytes).unwrap_or(i64::MAX);
    let now_ms = now.as_millisecond();
    loop {
        let mut tx = database.write().await?;
        SERIAL.lock(&mut tx).await?;
        // A block goes when its newest record does, so its span is how much too long a record may stay.
        let busy = expire(&mut tx, now_ms.saturating_sub(max_age_ms)).await?
            | merge(&mut tx, DAY_MS.min(max_age_ms / 16)).await?
            | shrink(&mut tx, Class::Users, max_bytes / 4 * 3).await?;
        let left = max_bytes - stored_bytes(Class::Users).get(&mut tx).await?.min(max_bytes / 4 * 3);
        let busy = busy | shrink(&mut tx, Class::Anonymous, left).await?;
        tx.execute("DELETE FROM audit_writers WHERE seen < $1", &values![now_ms - 365 * DAY_MS]).await?;
        tx.commit().await?;
        if !busy {
            return Ok(());
        }
    }
}

/// Like the other steps, it does a bounded amount and returns whether there may be more.
async fn expire(tx: &mut Session, before_ms: i64) -> Result<bool> {
    let oldest = "id IN (SELECT id FROM audit_blocks WHERE last_time < $1 ORDER BY last_time LIMIT 256)";
    Ok(store::remove(tx, oldest, &values![before_ms]).await? > 0)
}

async fn shrink(tx: &mut Session, class: Class, max_bytes: i64) -> Result<bool> {
    let mut excess = stored_bytes(class).get(tx).await? - max_bytes;
    if excess <= 0 {
        return Ok(false);
    }
    let of_class = format!("part {} {ANONYMOUS_PART}", if class == Class::Anonymous { "=" } else { "<>" });
    let sql = format!(
        "SELECT last_time, id, bytes FROM audit_blocks WHERE {of_class} ORDER BY last_time, id LIMIT 256"
    );
    let mut newest_to_go = None;
    for (last_time, id, bytes) in tx.rows::<(i64, i64, i64)>(&sql, &[]).await? {
        if excess > 0 {
            excess -= bytes;
            newest_to_go = Some((last_time, id));
        }
    }
    let Some((last_time, id)) = newest_to_go else { return Ok(false) };
    store::remove(tx, &format!("{of_class} AND (last_time, id) <= ($1, $2)"), &values![last_time, id])
        .await?;
    Ok(excess > 0)
}

/// Small blocks of one lane that follow each other.
#[derive(Clone, Copy)]
struct Group {
    ids: (i64, i64),
    times: (i64, i64),
    raw_bytes: i64,
    blocks: usize,
}

impl Group {
    fn joined(self, next: Self, max_span_ms: i64) -> Option<Self> {
        let times = (self.times.0.min(next.times.0), self.times.1.max(next.times.1));
        let raw_bytes = self.raw_bytes + next.raw_bytes;
        let fits = raw_bytes <= FULL_BYTES as i64 && times.1 - times.0 <= max_span_ms;
        fits.then_some(Self {
            ids: (self.ids.0, next.ids.1),
            times,
            raw_bytes,
            blocks: self.blocks + next.blocks,
        })
    }
}

async fn merge(tx: &mut Session, max_span_ms: i64) -> Result<bool> {
    // More than all lanes can leave unmerged, so a full list always brings progress.
    const LISTED: usize = 1024;
    let sql = "SELECT id, part, slow, first_time, last_time, raw_bytes FROM audit_blocks \
               WHERE mergeable = 1 ORDER BY id LIMIT $1";
    let small: Vec<(i64, i64, i64, i64, i64, i64)> = tx.rows(sql, &values![LISTED as i64]).await?;
    for lane in Lane::all() {
        let mut growing: Option<Group> = None;
        for &(id, part, slow, first_time, last_time, raw_bytes) in &small {
            if lane != (Lane { part, slow: slow == 1 }) {
                continue;
            }
            let next = Group { ids: (id, id), times: (first_time, last_time), raw_bytes, blocks: 1 };
            let joined = growing.and_then(|group| group.joined(next, max_span_ms));
            if let (Some(complete), None) = (growing, joined) {
                rewrite(tx, lane, complete, true).await?;
            }
            growing = joined.or(Some(next));
        }
        if let Some(group) = growing.filter(|group| group.blocks >= WORTH_MERGING) {
            rewrite(tx, lane, group, false).await?;
        }
    }
    Ok(small.len() == LISTED)
}

/// Puts one block in place of a group. A complete one is never merged again.
async fn rewrite(tx: &mut Session, lane: Lane, group: Group, mut complete: bool) -> Result<()> {
    const MEMBERS: &str = "mergeable = 1 AND part = $1 AND slow = $2 AND id BETWEEN $3 AND $4";
    let members = values![lane.part, i64::from(lane.slow), group.ids.0, group.ids.1];
    if group.blocks > 1 {
        let sql = format!(
            "SELECT id, serials, data FROM audit_blocks JOIN audit_data USING (id) WHERE {MEMBERS} ORDER BY id"
        );
        let stored: Vec<(i64, Vec<u8>, Vec<u8>)> = tx.rows(&sql, &members).await?;
        let rows: Result<Vec<_>> = stored.iter().map(|(id, _, data)| block::unpack(*id, data)).collect();
        let serials: Vec<u8> = stored.into_iter().flat_map(|(_, serials, _)| serials).collect();
        let first_serial = block::serials::each(&serials).next().unwrap_or(group.ids.0);
        match rows.map(|rows| Block::take(lane, &mut rows.concat().as_slice(), usize::MAX)) {
            Ok(Some(block)) => {
                store::remove(tx, MEMBERS, &members).await?;
                store::insert(
                    tx,
                    &[Numbered { block: &block, first_serial, last_serial: group.ids.1, serials }],
                )
                .await?;
            }
            // A damaged block must not stop upkeep. A search that needs it reports it.
            _ => complete = true,
        }
    }
    if complete {
        tx.execute(&format!("UPDATE audit_blocks SET mergeable = 0 WHERE {MEMBERS}"), &members).await?;
    }
    Ok(())
}
