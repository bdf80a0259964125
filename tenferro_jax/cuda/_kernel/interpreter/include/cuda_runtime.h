// All that a kernel can use of it is built in.
