//! The operator's console and the tenant portal, driven in Chromium and Firefox through nginx.

/// Turns each listed `fn(&Browser)` into two tests, `chromium::NAME` and `firefox::NAME`.
macro_rules! in_both_browsers {
    ($($test:ident),* $(,)?) => {
        mod chromium {$(
            #[test]
            #[ignore = "needs Chromium and nginx; use tests/run"]
            fn $test() {
                super::$test(&scrollgate_harness::Browser::start());
            }
        )*}

        mod firefox {$(
            #[test]
            #[ignore = "needs Firefox and nginx; use tests/run"]
            fn $test() {
                super::$test(&scrollgate_harness::Browser::firefox());
            }
        )*}
    };
}

mod outages;
mod portal;
mod routes;
mod tasks;

use std::{fs, ops::Deref};

use scrollgate_harness::{ADMIN_TOKEN, Browser, ExternalServer, Node, free_ports};
use serde_json::{Value, json};
use tempfile::NamedTempFile;

use crate::{acme::Acme, reverse_proxy::nginx_in_front_of};

/// Used in names and objects. If a page failed to escape it, the page would contain an `img`.
const MARKUP: &str = "<img src=x onerror=alert(1)>";
const SUPPORT_TOKEN: &str = "support-secret";

/// A node behind nginx, which keeps its ports when it restarts. It has the operator `helpdesk`.
struct Site {
    acme: Acme,
    nginx: ExternalServer,
    _config: NamedTempFile,
}

impl Site {
    /// `settings` are further tables of the configuration file.
    fn start(settings: &str) -> Self {
        let config = NamedTempFile::new().unwrap();
        let operator = "[operators.helpdesk]\ntoken_env = 'HELPDESK_TOKEN'\nrole = 'support'";
        fs::write(&config, format!("{operator}\n{settings}")).unwrap();
        let port = free_ports();
        let [public, private] = [port, port + 1].map(|port| format!("127.0.0.1:{port}"));
        let nginx = nginx_in_front_of(&format!("http://{public}"), &format!("http://{private}"));
        let node = Node::start(|serve| {
            serve.arg("--config").arg(config.path()).envs([
                ("SCROLLGATE_LISTEN", public.as_str()),
                ("SCROLLGATE_PRIVATE_LISTEN", &private),
                ("SCROLLGATE_PUBLIC_URL", &format!("{}/public", nginx.url)),
                ("SCROLLGATE_HINTS_ALLOW_NETWORKS", "127.0.0.1/32"),
                ("HELPDESK_TOKEN", SUPPORT_TOKEN),
            ]);
        });
        Self { acme: Acme::on(node.ready()), nginx, _config: config }
    }

    fn console_url(&self, fragment: &str) -> String {
        format!("{}/private/console#{fragment}", self.nginx.url)
    }
}

impl Deref for Site {
    type Target = Acme;

    fn deref(&self) -> &Acme {
        &self.acme
    }
}

/// What a user does on a page. Controls are found by their visible labels.
pub trait User {
    fn see(&self, text: &str);
    fn see_no(&self, text: &str);
    /// Waits for a table row whose cells start with these texts.
    fn see_row(&self, cells: &[&str]);
    /// Clicks a link, a button or a checkbox.
    fn choose(&self, label: &str);
    /// Types into a field. A `\n` presses Enter.
    fn fill(&self, label: &str, text: &str);
    fn sign_in(&self, url: &str);
    /// Waits until exactly `count` secrets are shown, and returns the newest.
    fn secret(&self, count: usize) -> String;
    fn evaluate(&self, expression: &str) -> Value;
    /// Asserts that nothing scrolls sideways, no cell is squeezed, and every field has a label.
    fn assert_readable(&self);
}

impl User for Browser {
    #[track_caller]
    fn see(&self, text: &str) {
        self.wait_for(&format!("document.body.innerText.includes({})", json!(text)));
    }

    #[track_caller]
    fn see_no(&self, text: &str) {
        self.wait_for(&format!("!document.body.innerText.includes({})", json!(text)));
    }

    #[track_caller]
    fn see_row(&self, cells: &[&str]) {
        self.wait_for(&format!(
            "[...document.querySelectorAll('tbody tr')].some((row) =>
                {}.every((text, index) => row.cells[index]?.textContent.startsWith(text)))",
            json!(cells)
        ));
    }

    #[track_caller]
    fn choose(&self, label: &str) {
        self.click(&control(label));
    }

    #[track_caller]
    fn fill(&self, label: &str, text: &str) {
        self.type_into(&format!("//label[span='{label}']/*[self::input or self::textarea]"), text);
    }

    #[track_caller]
    fn sign_in(&self, url: &str) {
        self.open(url);
        self.fill("Token", &format!("{ADMIN_TOKEN}\n"));
        self.see("Sign out");
    }

    #[track_caller]
    fn secret(&self, count: usize) -> String {
        self.wait_for(&format!("document.querySelectorAll('.secret').length === {count}"));
        let newest =
            self.evaluate("document.querySelector('.secret:last-child > code').textContent");
        newest.as_str().unwrap().into()
    }

    #[track_caller]
    fn evaluate(&self, expression: &str) -> Value {
        self.run_script(&format!("return {expression}"), json!([]))
    }

    #[track_caller]
    fn assert_readable(&self) {
        self.see_no("Loading…");
        let faults = self.evaluate(
            "[
                ...[...document.querySelectorAll('html, .table, dialog')]
                    .filter((box) => box.scrollWidth > box.clientWidth),
                ...[...document.querySelectorAll('td > div')]
                    .filter((cell) => cell.textContent.length > 20 && cell.clientWidth < 80),
                ...[...document.querySelectorAll('input, select, textarea')]
                    .filter((field) => !field.labels.length),
            ].map((element) => element.outerHTML.slice(0, 300))",
        );
        assert_eq!(faults, json!([]));
    }
}

/// Returns the XPath of the link, button or checkbox with this label.
fn control(label: &str) -> String {
    format!("//*[self::a or self::button or self::label][.='{label}' or @aria-label='{label}']")
}
