// The calls of the Python API's `Review`, and what the server last said of the project.

export const project = { status: null };

export async function call(name, parameters = {}) {
  let response, result;
  try {
    const headers = { "Content-Type": "application/json" };
    const whole = (_, value) => (typeof value === "string" ? value.toWellFormed() : value);
    response = await fetch(`/api/${name}`, { method: "POST", headers, body: JSON.stringify(parameters, whole) });
    result = await response.json();
  } catch {
    const message = "The server does not answer. Start `caption-assets review` again.";
    throw Object.assign(new Error(message), { type: "Offline" });
  }
  if (!response.ok) throw Object.assign(new Error(result.error.message), { type: result.error.type });
  return result;
}

// Gives a function that says whether its caller is still the latest, as replies come in any order.
export function turns() {
  let latest = 0;
  return () => {
    const mine = ++latest;
    return () => mine === latest;
  };
}
