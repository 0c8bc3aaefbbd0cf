//! Why a client's new tasks are refused: a journal that cannot be written, or too many of its own.

use bytesize::ByteSize;
use whimbrel_protocol::{ClientNumber, message::ToClient};

use super::Machine;

/// What the rows take that a client may have sent before it hears of a refusal.
const UNDER_WAY_BYTES: u64 = 256 << 20;

impl Machine {
    pub(super) fn refusal(&self, client: ClientNumber) -> Option<String> {
        let is_over = self.clients.get(client).is_some_and(|client| client.over_allowance);
        self.journal_fault.clone().or_else(|| is_over.then(|| self.describe_allowance()))
    }

    pub(super) fn tell_refusal(&mut self, client: ClientNumber) {
        self.clients.send(client, ToClient::Refusing(self.refusal(client)));
    }

    /// Called after each batch. Rows that were under way are still taken, so that none fails
    /// unheard, but not without end. A job is taken whole.
    pub(super) fn check_allowance(&mut self, number: ClientNumber, has_submitted: bool) {
        let (bytes, most_bytes) = (self.tasks.bytes_of(number), self.settings.client_memory_bytes);
        if has_submitted && bytes > most_bytes.saturating_add(most_bytes / 2).saturating_add(UNDER_WAY_BYTES)
        {
            self.remove_client(number, Some(&self.describe_allowance()));
        } else if let Some(client) = self.clients.get_mut(number)
            && bytes > most_bytes
            && !std::mem::replace(&mut client.over_allowance, true)
        {
            tracing::warn!(client = number.0, "refusing a client's tasks, which fill its share of memory");
            self.tell_refusal(number);
        }
    }

    pub(super) fn lift_refusals(&mut self) {
        let enough_bytes = self.settings.client_memory_bytes / 10 * 9;
        let over = self.clients.iter().filter(|(_, client)| client.over_allowance).map(|(number, _)| number);
        for number in over.filter(|number| self.tasks.bytes_of(*number) <= enough_bytes).collect::<Vec<_>>() {
            self.clients.get_mut(number).into_iter().for_each(|client| client.over_allowance = false);
            self.tell_refusal(number);
        }
    }

    fn describe_allowance(&self) -> String {
        format!(
            "this client's tasks take over {} of the scheduler's memory\n\
             hint: drop some futures or forget a job, or start the scheduler with a higher --client-memory",
            ByteSize(self.settings.client_memory_bytes)
        )
    }
}
