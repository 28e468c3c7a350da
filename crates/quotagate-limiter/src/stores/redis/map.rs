//! Which primary holds which keys. One server, and a group that sentinels watch, have one.

use std::sync::Arc;
use std::time::Duration;

use redis::ConnectionInfo;
use tokio::sync::watch;

pub(super) const SLOTS: usize = 16384;
const ASK_EVERY: Duration = Duration::from_millis(500);

/// A primary, or why it is not known.
pub(super) type Primary = Result<ConnectionInfo, String>;

/// The parts of a store. A part keeps its number through a failover, and so do the refunds that wait for it.
pub(super) struct Map {
    pub(super) primaries: Vec<Primary>,
    /// Each slot's part. With no slots, the first part holds every key.
    part_of_slot: Vec<usize>,
}

/// Servers that know where the primaries are.
pub(super) trait Guide: Send + 'static {
    fn ask(&mut self, known: &Map) -> impl Future<Output = Result<Map, String>> + Send;
}

impl Map {
    pub(super) fn of_one(primary: Primary) -> Self {
        Self { primaries: vec![primary], part_of_slot: Vec::new() }
    }

    /// Our keys hold no braces, so all of a key is hashed.
    pub(super) fn part_of(&self, key: &str) -> usize {
        let slot = usize::from(crc16::State::<crc16::XMODEM>::calculate(key.as_bytes())) % SLOTS;
        self.part_of_slot.get(slot).copied().unwrap_or(0)
    }

    /// A part that has lost its slots points to another's primary, so that what waits for it is carried.
    pub(super) fn is_spare(&self, part: usize) -> bool {
        self.primaries[..part].iter().any(|earlier| is_same(earlier, &self.primaries[part]))
    }

    /// The map in which slot `n` is held by `primaries[owners[n]]`.
    pub(super) fn moved(&self, primaries: &[Primary], owners: &[usize]) -> Self {
        let heir = |(part, old): (usize, &Primary)| {
            let slot = || self.part_of_slot.iter().position(|&owner| owner == part).unwrap_or(0);
            primaries
                .iter()
                .find(|new| is_same(new, old))
                .unwrap_or_else(|| &primaries[owners[slot()]])
                .clone()
        };
        let mut map =
            Self { primaries: self.primaries.iter().enumerate().map(heir).collect(), part_of_slot: vec![] };
        let parts: Vec<_> = primaries.iter().map(|primary| map.admit(primary)).collect();
        map.part_of_slot = owners.iter().map(|&owner| parts[owner]).collect();
        map
    }

    fn admit(&mut self, primary: &Primary) -> usize {
        if let Some(part) = self.primaries.iter().position(|known| is_same(known, primary)) {
            return part;
        }
        let count = self.primaries.len();
        let part = (0..count).find(|&part| self.is_spare(part)).unwrap_or(count);
        self.primaries.splice(part..count.min(part + 1), [primary.clone()]);
        part
    }
}

fn is_same(a: &Primary, b: &Primary) -> bool {
    a.as_ref().ok().map(ConnectionInfo::addr) == b.as_ref().ok().map(ConnectionInfo::addr)
}

/// Follows the primaries for as long as someone listens. After a planned failover the old one still takes
/// writes for a while, so waiting for an error would split the counts.
pub(super) async fn follow(mut guide: impl Guide) -> watch::Receiver<Arc<Map>> {
    let unknown = |cause| Map::of_one(Err(cause));
    let first = guide.ask(&unknown(String::new())).await.unwrap_or_else(unknown);
    let (publish, map) = watch::channel(Arc::new(first));
    tokio::spawn(async move {
        while !publish.is_closed() {
            tokio::time::sleep(ASK_EVERY).await;
            let known = Arc::clone(&publish.borrow());
            // While no one answers, the last map is the best guess.
            let found = guide.ask(&known).await;
            if found.is_ok() || matches!(known.primaries[..], [Err(_)]) {
                let _ = publish.send(Arc::new(found.unwrap_or_else(unknown)));
            }
        }
    });
    map
}

#[cfg(test)]
mod tests {
    use redis::IntoConnectionInfo;

    use super::*;

    #[test]
    fn parts_keep_their_numbers_and_spare_ones_are_used_again() {
        let mut map = Map::of_one(Err(String::new()));
        for (holders, parts, hosts) in [
            ("abc", [0, 1, 2], "abc"),
            ("adc", [0, 1, 2], "adc"),
            ("cda", [2, 1, 0], "adc"),
            ("cca", [1, 1, 0], "acc"),
            ("cea", [1, 2, 0], "ace"),
        ] {
            let primary = |host| Ok(format!("redis://{host}").into_connection_info().unwrap());
            map = map.moved(&holders.chars().map(primary).collect::<Vec<_>>(), &[0, 1, 2]);
            let host = |primary: &Primary| primary.as_ref().unwrap().addr().to_string().remove(0);
            assert_eq!(map.primaries.iter().map(host).collect::<String>(), hosts);
            assert_eq!(map.part_of_slot, parts);
        }
    }
}
