//! Removing the records that are too old, or for which there is no room.
//!
//! Each step does a bounded amount and returns whether there may be more.

use std::time::Duration;

use super::bloom::{self, Term};
use super::lane::{ANONYMOUS_PART, Lane, SYSTEM_PART};
use super::owner::Owner;
use super::store::{self, ANONYMOUS_BYTES, USER_BYTES, Unpacked};
use super::{AuditSettings, Kind};
use crate::Result;
use crate::session::{Session, values};

/// A caller with no more than this part of the size loses records only when everyone does.
const CALLER_SHARE: i64 = 16;
/// Likewise for all the lighter anonymous callers together, since addresses are easy to come by.
const ANONYMOUS_SHARE: i64 = 4;
/// How long a node's settings hold after it has stopped, so that they outlast its restart.
const SETTINGS_LAST: Duration = Duration::from_mins(5);

pub(super) struct Retention {
    pub(super) max_age_ms: i64,
    max_bytes: i64,
}

impl Retention {
    /// The longest age and the largest size of any running node, so that a node that was started without the
    /// flags removes nothing that the others keep.
    pub(super) async fn agree(tx: &mut Session, own: &AuditSettings, now_ms: i64) -> Result<Self> {
        let max_age_ms = i64::try_from(own.max_age.as_millis()).unwrap_or(i64::MAX);
        let max_bytes = i64::try_from(own.max_bytes).unwrap_or(i64::MAX);
        if !tx.is_postgres() {
            return Ok(Self { max_age_ms, max_bytes });
        }
        let announce = "INSERT INTO audit_retention VALUES ($1, $2, $3) \
                        ON CONFLICT (max_age, max_bytes) DO UPDATE SET seen = $3";
        tx.execute(announce, &values![max_age_ms, max_bytes, now_ms]).await?;
        let lapsed = now_ms - SETTINGS_LAST.as_millis() as i64;
        tx.execute("DELETE FROM audit_retention WHERE seen < $1", &values![lapsed]).await?;
        let most = tx.row("SELECT MAX(max_age), MAX(max_bytes) FROM audit_retention", &[]).await?;
        let (max_age_ms, max_bytes) = most.unwrap_or((max_age_ms, max_bytes));
        Ok(Self { max_age_ms, max_bytes })
    }

    pub(super) async fn remove_expired(&self, tx: &mut Session, now_ms: i64) -> Result<bool> {
        let oldest = "id IN (SELECT id FROM audit_blocks WHERE last_time < $1 ORDER BY last_time LIMIT 256)";
        Ok(store::remove(tx, oldest, &values![now_ms.saturating_sub(self.max_age_ms)]).await? > 0)
    }

    /// Takes room from a holder that is above its share, or else from the oldest of users' requests.
    pub(super) async fn remove_excess(&self, tx: &mut Session) -> Result<bool> {
        let anonymous_bytes = ANONYMOUS_BYTES.get(tx).await?;
        let mut excess = USER_BYTES.get(tx).await? + anonymous_bytes - self.max_bytes;
        if excess > 0 {
            excess -= store::bytes_of(tx, Owner::ADMIN).await?;
        }
        if excess <= 0 {
            return Ok(false);
        }
        // Size alone would let a flood push out a customer whose long history is larger than the flood.
        let mut chosen = (0.0, Holder::Users, excess);
        for (holder, bytes, share) in self.above_their_share(tx, anonymous_bytes).await? {
            let Some(rate) = holder.latest_rate(tx).await? else {
                if let Holder::Caller(owner) = holder {
                    // A node of an earlier release has removed its blocks, and kept no totals.
                    store::forget(tx, owner).await?;
                    return Ok(true);
                }
                continue;
            };
            let pressure = bytes as f64 * rate;
            if pressure > chosen.0 {
                chosen = (pressure, holder, excess.min(bytes - share));
            }
        }
        let (_, holder, bytes) = chosen;
        holder.remove_oldest(tx, bytes).await
    }

    /// Each such holder, with its size and its share.
    async fn above_their_share(
        &self,
        tx: &mut Session,
        mut anonymous_bytes: i64,
    ) -> Result<Vec<(Holder, i64, i64)>> {
        let caller_share = self.max_bytes / CALLER_SHARE;
        let mut holders = Vec::new();
        let large = "SELECT owner, bytes FROM audit_owners WHERE bytes > $1";
        for (owner, bytes) in tx.rows::<(i64, i64)>(large, &values![caller_share]).await? {
            let owner = Owner(owner);
            if owner.is_one_caller() {
                holders.push((Holder::Caller(owner), bytes, caller_share));
            }
            if owner.is_anonymous() {
                anonymous_bytes -= bytes;
            }
        }
        let anonymous_share = self.max_bytes / ANONYMOUS_SHARE;
        if anonymous_bytes > anonymous_share {
            holders.push((Holder::Anonymous { caller_share }, anonymous_bytes, anonymous_share));
        }
        Ok(holders)
    }
}

/// Blocks that lose their oldest together.
#[derive(Clone, Copy)]
enum Holder {
    Caller(Owner),
    /// The anonymous callers that are within their own share.
    Anonymous {
        caller_share: i64,
    },
    /// All signed-in callers.
    Users,
}

impl Holder {
    /// The condition on `audit_blocks`, and the value of its `$1`.
    fn blocks(self) -> (String, i64) {
        match self {
            // The index is used only if the query repeats its condition.
            Self::Caller(owner) => ("owner = $1 AND owner <> 0".into(), owner.0),
            Self::Anonymous { caller_share } => {
                let large = "SELECT owner FROM audit_owners WHERE bytes > $1";
                (format!("part = {ANONYMOUS_PART} AND owner NOT IN ({large})"), caller_share)
            }
            Self::Users => (format!("part + 0 < {SYSTEM_PART} AND owner <> $1"), Owner::ADMIN.0),
        }
    }

    /// The bytes a millisecond at which its newest blocks were filled, if it has any.
    async fn latest_rate(self, tx: &mut Session) -> Result<Option<f64>> {
        let (blocks, value) = self.blocks();
        let sql = format!(
            "SELECT CAST(SUM(bytes) AS BIGINT), MAX(last_time) - MIN(first_time) FROM \
             (SELECT bytes, first_time, last_time FROM audit_blocks WHERE {blocks} \
             ORDER BY last_time DESC, id DESC LIMIT 32) AS newest"
        );
        let found: Option<(Option<i64>, Option<i64>)> = tx.row(&sql, &values![value]).await?;
        let found = found.and_then(|(bytes, span_ms)| bytes.zip(span_ms));
        Ok(found.map(|(bytes, span_ms)| bytes as f64 / span_ms.max(1000) as f64))
    }

    async fn remove_oldest(self, tx: &mut Session, mut bytes_to_go: i64) -> Result<bool> {
        let (blocks, value) = self.blocks();
        let admin = Term::kind(Kind::Admin);
        let sql = format!(
            "SELECT last_time, id, bytes, part, owner, {} FROM audit_blocks WHERE {blocks} \
             ORDER BY last_time, id LIMIT 256",
            bloom::word_sql("$2")
        );
        let oldest: Vec<(i64, i64, i64, i64, i64, Vec<u8>)> =
            tx.rows(&sql, &values![value, i64::from(admin.word())]).await?;
        let mut newest_to_go = None;
        let mut kept = Vec::new();
        for (last_time, id, bytes, part, owner, word) in oldest {
            // Earlier releases put a user's admin records in the blocks of their requests.
            if Owner(owner) == Owner::SHARED
                && admin.may_be_in(&word)
                && let Some(block) = Unpacked::read(tx, "id = $1", &values![id]).await?
            {
                let lane = Lane { part, slow: false, admin: true };
                kept.extend(block.repack(lane, |row| (row.kind() == Kind::Admin).then_some(Owner::ADMIN)));
            }
            newest_to_go = Some((last_time, id));
            bytes_to_go -= bytes;
            if bytes_to_go <= 0 {
                break;
            }
        }
        let Some((last_time, id)) = newest_to_go else { return Ok(false) };
        let to_go = format!("{blocks} AND (last_time, id) <= ($2, $3)");
        store::remove(tx, &to_go, &values![value, last_time, id]).await?;
        store::insert_repacked(tx, &kept).await?;
        Ok(true)
    }
}
