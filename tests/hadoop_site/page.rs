//! The web page behind the ResourceManager's proxy. A cluster with two ResourceManagers in one JVM has no working proxy.

use crate::edge_node::EdgeNode;
use crate::of_site;
use crate::rig::{Browser, HOLD, assert_mentions, wait_for};

#[test]
fn the_page_works_under_the_proxys_prefix() {
    let Some(edge) = of_site(EdgeNode::new()) else { return };
    let Some(browser) = Browser::open(&edge.sandbox) else { return };
    let job = edge.detach("-n 2", HOLD);
    wait_for("the job to run", || (edge.status(&job)["state"] == "RUNNING").then_some(()));
    let url = edge.status(&job)["tracking_url"].as_str().unwrap().to_owned();
    assert_mentions(&url, &["/proxy/application_"]);
    browser.visit(&url);
    let page = browser.wait_for_text("STARTED 2");
    assert_mentions(&page, &[&job, "This page shows states only"]);
    assert!(!page.contains("sleep"), "{page}");
    browser.click("#grid [data-rank='1']");
    browser.wait_for_text("Memory of rank 1");
    let styled =
        "getComputedStyle(grid).display == 'grid' && location.pathname.startsWith('/proxy/')";
    assert_eq!(browser.evaluate(styled), true);
    edge.mpictl("kill").arg(&job).succeed();
    // Once the application has ended, the proxy answers every request with a page of its own.
    wait_for("the application to end", || {
        edge.application().filter(|it| it.final_status == "KILLED")
    });
    browser.wait_for_text("The coordinator does not answer.");
}
