//! The page's lists of jobs and nodes, and its warning.

use std::collections::BTreeSet;

use nix::sys::signal::Signal;

use super::{HTML, Scene, open, row};
use crate::rig::{Browser, Cluster, GATE, HOLD, Sandbox, assert_mentions, wait_until};

/// Holds the page's next request for the lists until `allow()` is called, and sets `answered` once it has the answer.
const HOLD_NEXT_LIST: &str = "void (window.fetch = (fetch => async (url, options) => {
    if (!url.includes('cluster')) return fetch(url, options);
    window.fetch = fetch;
    await new Promise(allow => window.allow = allow);
    const answer = await (await fetch(url, options)).json();
    setTimeout(() => window.answered = true);
    return { ok: true, json: () => answer };
})(fetch))";

#[test]
fn focus_a_click_and_the_open_job_survive_changes_of_the_list() {
    let sandbox = Sandbox::new();
    let Some(Scene { browser, admin, cluster: _cluster }) = Scene::new(&sandbox) else { return };
    let [first, second, third] = [HOLD, GATE, HOLD].map(|script| admin.detach("", script));
    admin.wait_for_state(&third, "RUNNING");
    let wait_until_open =
        |job: &str| browser.wait_until(&format!("title.textContent.includes('{job} ·')"));
    open(&browser, &admin, "");
    wait_until_open(&third);
    let newer = admin.detach("", HOLD);
    browser.wait_for_text(&newer);
    browser.wait_for_refresh();
    assert_mentions(&browser.texts("#title").concat(), &[&third]);

    wait_until("the focus to reach the job", || {
        browser.type_keys(Browser::TAB);
        browser.evaluate("document.activeElement.hash") == format!("#job={second}")
    });
    // Its row moves to the ended jobs.
    sandbox.write("go", "");
    browser.wait_for_text("Ended");
    browser.wait_for_refresh();
    browser.type_keys(Browser::ENTER);
    wait_until_open(&second);

    // A new job would push the row away from the pointer.
    browser.evaluate(HOLD_NEXT_LIST);
    browser.wait_until("window.allow");
    let newest = admin.detach("", HOLD);
    admin.wait_for_state(&newest, "RUNNING");
    browser.press(&row(&first), 0);
    browser.evaluate("allow()");
    browser.wait_until("window.answered");
    browser.release(0);
    wait_until_open(&first);
    browser.wait_for_text(&newest);
}

#[test]
fn every_job_can_be_found_and_read_on_a_narrow_screen() {
    let sandbox = Sandbox::new();
    let Some(Scene { browser, admin, cluster: _cluster }) = Scene::new(&sandbox) else { return };
    let running = admin.detach("", HOLD);
    admin.wait_for_state(&running, "RUNNING");
    let name = |number| format!("{}-{number:03}", "a_long_name_of_a_simulation".repeat(4));
    // A job that no node can hold ends at once.
    for number in 0..110 {
        admin.run("-n 99 --name").arg(name(number)).arg("true").finish().refusal(125);
    }
    browser.set_width(390);
    open(&browser, &admin, "");
    browser.wait_for_text("10 older jobs");
    assert_mentions(&browser.texts("#jobs a")[0], &[&running]);
    let fits = "[...document.querySelectorAll('#jobs .name')].every(it => it.scrollWidth <= it.clientWidth && it.getBoundingClientRect().right <= 390)";
    assert_eq!(
        browser.evaluate(&format!("{fits} && document.documentElement.scrollWidth <= 390")),
        true
    );

    let names = || browser.texts("#jobs .name:not(.code)");
    let mut seen = names();
    browser.click("#older");
    browser.wait_for_text("\n0 older jobs");
    seen.extend(names());
    assert_eq!((seen.len(), BTreeSet::from_iter(seen)), (110, (0..110).map(name).collect()));
    browser.click("#newer");
    browser.wait_for_text("10 older jobs");

    // The oldest job is on no page that has been sent now.
    browser.fill("#filter", "N-000 long");
    wait_until("the filter to act", || names() == [name(0)]);
    assert_mentions(&browser.texts("#totals").concat(), &["1 job running"]);
    browser.fill("#filter", "nothing-like-it");
    browser.wait_for_text("No job matches the filter.");
}

#[test]
fn the_lists_explain_an_empty_cluster_the_queue_and_a_drained_node() {
    let sandbox = Sandbox::new();
    let Some(browser) = Browser::open(&sandbox) else { return };
    let mut cluster = Cluster::start(sandbox.client(), Cluster::free_address(), "state", "--web 0");
    let admin = cluster.admin();
    open(&browser, &admin, "");
    assert_mentions(&browser.wait_for_text("No jobs yet"), &["No nodes yet"]);

    cluster.add_agent("n1", "");
    cluster.add_agent("n2", "");
    admin.mpictl("node drain n2 --reason").arg(HTML).succeed();
    assert_mentions(&browser.wait_for_text(&format!("Drained: {HTML}")), &["4 of 8 cores free"]);
    let array = admin.detach(
        "--array 1-50 -n 2",
        "[ $MPICTL_INDEX = 1 ] && exit 3; echo member $MPICTL_INDEX; exec sleep 600",
    );
    browser.wait_for_text("array, 0/50 finished, 1 failed, 2 running");
    let waiting = admin.detach("-n 4", "true");
    let reason = admin.wait_for_state(&waiting, "PENDING")["progress"].as_str().unwrap().to_owned();
    browser.wait_for_text(&reason);
    assert_mentions(&browser.texts(&row(&waiting)).concat(), &["position", "waiting"]);
    assert_eq!(browser.texts("#jobs a").len(), 2);
    assert_eq!(browser.evaluate("[window.broken, document.images.length].join()"), ",0");
    browser.click(&format!("#about a[href$='{array}_2']"));
    browser.wait_for_text("[1] member 2");
}

#[test]
fn a_frozen_coordinator_is_warned_of_however_the_page_is_scrolled() {
    let sandbox = Sandbox::new();
    let Some(Scene { browser, admin, cluster }) = Scene::new(&sandbox) else { return };
    let job = admin.detach("-n 4", HOLD);
    browser.set_width(390);
    // The browser's clock is a day ahead.
    let skew = "Date.now = (now => () => now() + 86_400_000)(Date.now)";
    browser
        .devtools("Page.addScriptToEvaluateOnNewDocument", serde_json::json!({ "source": skew }));
    open(&browser, &admin, &job);
    browser.wait_for_text("[3] ready");
    let time = browser.texts(&format!("{} .details > :last-child", row(&job))).concat();
    assert!(!time.rsplit(" · ").next().unwrap().contains(['h', 'd']), "{time}");

    browser.evaluate("scrollTo(0, 1e6)");
    cluster.signal_coordinator(Signal::SIGSTOP);
    browser.wait_for_text("The coordinator does not answer. What you see is");
    let is_in_view =
        browser.evaluate("scrollY > 100 && trouble.contains(document.elementFromPoint(195, 10))");
    cluster.signal_coordinator(Signal::SIGCONT);
    assert_eq!(is_in_view, true);
    browser.wait_until("trouble.hidden");
}
