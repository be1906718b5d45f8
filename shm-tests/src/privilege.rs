//! Skipping the scenarios that need root.

use std::io::Write;
use std::sync::OnceLock;

use crate::isolation::unshare_mounts;
use crate::scene::Scene;

/// Whether this user may make namespaces, mount, and become another user. If not, says that the
/// calling test is skipped, or fails it when `PLANCAST_REQUIRE_PRIVILEGED=1`.
pub fn privileged() -> bool {
    static ALLOWED: OnceLock<bool> = OnceLock::new();
    let allowed = *ALLOWED.get_or_init(|| {
        let probe = Scene::empty().spawn(|me| {
            let is_root = nix::unistd::geteuid().is_root();
            me.send(&(is_root && unshare_mounts().is_ok()));
            Ok(())
        });
        probe.recv()
    });
    if !allowed {
        let why = "needs root with CAP_SYS_ADMIN, for namespaces, mounts or users";
        let required = std::env::var_os("PLANCAST_REQUIRE_PRIVILEGED").is_some_and(|on| on == "1");
        assert!(
            !required,
            "this test {why}, and PLANCAST_REQUIRE_PRIVILEGED=1 forbids skipping it"
        );
        skipped(why);
    }
    allowed
}

/// Says that the calling test is skipped. `why` follows its name, as in "needs root".
pub fn skipped(why: &str) {
    let thread = std::thread::current();
    let notice = format!("\nSKIPPED: {} {why}\n", thread.name().unwrap_or("a test"));
    // The test runner would swallow `eprintln!`.
    std::io::stderr().write_all(notice.as_bytes()).unwrap();
}
