// The button that signs out. It shows only in a browser that has signed in with a token.

import { notify } from "./api.js";

export async function setUpSignOut(button) {
  const session = await fetch("session").then((response) => response.json()).catch(() => null);
  button.hidden = !session?.is_signed_in;
  if (session?.name) button.title = `Signed in with the token ${session.name}`;
  button.onclick = async () => {
    const response = await fetch("session", { method: "DELETE" }).catch(() => null);
    if (response?.ok) location.reload();
    else notify(button, ["The server does not answer, so you are still signed in. Try again, or clear this site's cookies."]);
  };
}
