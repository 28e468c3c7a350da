//! How the stores are. Nothing here waits for one.

use bytesize::ByteSize;
use quotagate_insight::words::counted;

use crate::admin::Admin;

pub(super) struct Check {
    pub(super) name: &'static str,
    pub(super) is_well: bool,
    pub(super) state: &'static str,
    pub(super) detail: String,
}

pub(super) fn checks(admin: &Admin) -> Vec<Check> {
    let (counters, storage) = (admin.limiter.usage(), &admin.storage);
    let check = |name, is_well, trouble, detail| Check {
        name,
        is_well,
        state: if is_well { "Healthy" } else { trouble },
        detail,
    };
    let size = |bytes: usize| ByteSize(bytes as u64);
    let memory = format!(
        "{} in use, {} dropped at the cap",
        size(counters.bytes),
        counted(counters.evicted, "counter")
    );
    let mut checks = vec![check("Memory", counters.evicted == 0, "Was full", memory)];
    checks.extend(admin.limiter.store_health().iter().map(|store| {
        let (outages, fallbacks) = (counted(store.outages, "outage"), counted(store.fallbacks, "request"));
        let name = if store.store == "redis" { "Redis" } else { "Durable counts" };
        check(name, store.is_up, "Down", format!("{outages}, {fallbacks} fell back to memory"))
    }));
    let database = match storage.is_reachable() {
        true => "Keys and users are up to date",
        false => "Known keys keep working",
    };
    checks.push(check("Database", storage.is_reachable(), "Down", database.into()));
    let (audit, lost) = (&storage.audit, storage.audit.lost());
    let queue = format!("{} waiting, {} lost", size(audit.queued_bytes()), counted(lost, "record"));
    let trouble = if audit.is_failing() { "Failing" } else { "Has gaps" };
    checks.push(check("Audit log", !audit.is_failing() && lost == 0, trouble, queue));
    checks
}
